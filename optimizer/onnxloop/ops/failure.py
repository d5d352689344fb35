"""Whether a node may run where the original did not run it."""

from onnxloop.graph import scalar
from onnxloop.graph.ir import Node
from onnxloop.graph.loop import Loop
from onnxloop.graph.symbolic import symbols
from onnxloop.ops.elements import runtime_checks
from onnxloop.ops.table import UnknownError, operator_of


def can_fail(node: Node) -> bool:
    """Whether it could raise, or never end."""
    if not node.bodies:
        return operator_of(node).can_fail(node) or shapes_can_clash(node)
    bounded = node.counted if isinstance(node, Loop) else node.op == "If"
    return not bounded or any(can_fail(inner) for body in node.bodies for inner in body.live_nodes())


def shapes_can_clash(node: Node) -> bool:
    """Whether its operands are not proven to fit each other, as those of a broadcast or a product must."""
    try:
        return any(all(part.op != "load" for part in scalar.walk(check)) for check in runtime_checks(node))
    except UnknownError:  # it has no formula
        return sum(map(bool, node.inputs)) > 1 and any(_has_free_axis(node, at) for at in range(len(node.inputs)))


def _has_free_axis(node: Node, position: int) -> bool:
    """The rows of a convolution are the one kind that no other operand has to fit."""
    value = node.inputs[position]
    return bool(value) and (value.shape is None or bool(symbols(*value.shape[(node.op, position) == ("Conv", 0) :])))
