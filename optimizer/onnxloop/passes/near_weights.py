"""ONNX Runtime packs a weight in advance only if it is stored in its reader's graph or in the one around that.

A weight that several bodies share is stored further out. A Reshape to its own shape, which ONNX Runtime folds at load,
gives the reader a copy nearby while the file still holds the weight once.
"""

from onnxloop.graph.ir import Constant, Graph, Node, Value, constant
from onnxloop.graph.order import sort_nodes

_PACKED = {"Gemm": (1,), "MatMul": (1,), "GRU": (1, 2), "LSTM": (1, 2)}
_FEWEST_ELEMENTS = 256


def bring_weights_near(graph: Graph) -> None:
    """Runs on a lowered graph, so it keeps the facts as they are."""
    reads = [(node, at) for node in graph.walk() if not node.domain for at in _PACKED.get(node.op, ())]
    copies: dict[tuple[Graph, Value], Value] = {}
    for node, position in [(node, at) for node, at in reads if _is_far(node.input(at), node.graph)]:
        weight, holder = node.inputs[position], node.graph.parent
        home = holder.graph if holder and holder.op != "If" else node.graph  # not at every step, should it stay
        if (home, weight) not in copies:
            copy = copies[home, weight] = Value(weight.name)
            copy.dtype, copy.shape, copy.inferred = weight.dtype, weight.shape, True
            home.append(Node("Reshape", [weight, constant(weight.shape)], [copy]))
        node.set_input(position, copies[home, weight])
    for home in {home for home, _ in copies}:
        sort_nodes(home)


def _is_far(weight: Value, reader: Graph) -> bool:
    if not isinstance(weight, Constant) or weight.size < _FEWEST_ELEMENTS or not reader.parent:
        return False
    graphs = (user.graph if isinstance(user, Node) else user for user in weight.users)
    return any(reader.parent.graph not in graph.scopes() for graph in graphs)
