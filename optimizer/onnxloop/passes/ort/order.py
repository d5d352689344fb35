"""Nodes stand in the file so that ONNX Runtime's default order has the lowest peak that a choice of ties gives.

a = big();  b = Reduce(huge());  a + b   ->   b runs first, so that a and huge never live together
"""

from onnxloop.graph.ir import Graph
from onnxloop.memory.order import default_order, frugal_order
from onnxloop.memory.simulation import Simulation
from onnxloop.memory.sizes import Sizes
from onnxloop.ops.infer import infer_graph
from onnxloop.passes.rewriting import Context, open_bodies

_LEAST_GAIN = 1.1  # the sizes are guesses, so a smaller gain may be none
_MOST_NODES = 5000  # in one graph: an unrolled model this long has little choice, and takes long to replay


def order_nodes(graph: Graph, context: Context) -> None:
    infer_graph(graph)
    _order(graph, context)


def _order(graph: Graph, context: Context) -> None:
    present = graph.live_nodes()
    for body in (body for node in present for body in open_bodies(node)):
        _order(body, context)
    if len(present) > _MOST_NODES:
        return
    running, frugal = default_order(graph), frugal_order(graph, Sizes().bytes)
    graph.nodes = frugal
    if default_order(graph) != running:
        lowered = Simulation(graph, Sizes()).peak_bytes
        graph.nodes = present
        if lowered * _LEAST_GAIN < Simulation(graph, Sizes()).peak_bytes:
            present = frugal
            context.done(graph.parent or frugal[0], "ordered nodes for a lower peak")
    graph.nodes = present
