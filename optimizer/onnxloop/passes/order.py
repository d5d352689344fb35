"""Nodes stand in the file so that ONNX Runtime's default order has the lowest peak that a choice of ties gives."""

from onnxloop.graph.ir import Graph
from onnxloop.memory.order import frugal_order
from onnxloop.memory.simulation import Simulation
from onnxloop.memory.sizes import Sizes
from onnxloop.ops.infer import infer_graph
from onnxloop.passes.rewriting import Context

_LEAST_GAIN = 1.1  # the sizes are guesses, so a smaller gain may be none
_MOST_NODES = 5000  # in one graph: an unrolled model this long has little choice, and takes long to replay


def order_nodes(graph: Graph, context: Context) -> None:
    infer_graph(graph)
    for scope in [*reversed([body for node in graph.walk() for body in node.bodies]), graph]:
        present = scope.live_nodes()
        if not 2 < len(present) <= _MOST_NODES or (frugal := frugal_order(scope, Sizes().bytes)) == present:
            continue
        before = Simulation(scope, Sizes()).peak_bytes
        scope.nodes = frugal
        if Simulation(scope, Sizes()).peak_bytes * _LEAST_GAIN < before:
            context.done(scope.parent or frugal[0], "ordered nodes for a lower peak")
        else:
            scope.nodes = present
