"""The order of a dataflow graph, in which a node waits for its inputs and for its control edges."""

from graphlib import CycleError, TopologicalSorter

from onnxloop.errors import OnnxloopError
from onnxloop.graph.ir import Node

DATAFLOW_DOMAIN = "tensorflow"
Controls = dict[Node, list[Node]]


def is_op(node: Node, *ops: str) -> bool:
    return node.op in ops and (node.domain == DATAFLOW_DOMAIN or (not node.domain and node.op == "Identity"))


def make_identity(node: Node) -> None:
    """Unlike removing the node, this keeps its control edges."""
    node.op, node.domain, node.attrs = "Identity", "", {}
    node.set_outputs(node.outputs[:1])


def predecessors(node: Node, controls: Controls) -> list[Node]:
    return [*(value.producer for value in node.reads() if value.producer), *controls.get(node, ())]


def in_order(nodes: list[Node], controls: Controls) -> list[Node]:
    """Edges from other nodes do not count."""
    members = set(nodes)
    waits = {node: [other for other in predecessors(node, controls) if other in members] for node in nodes}
    try:
        return list(TopologicalSorter(waits).static_order())
    except CycleError as error:
        node = error.args[1][0]
        raise OnnxloopError(f"the graph has a cycle through {node.op} {node.name!r} that is no loop") from None
