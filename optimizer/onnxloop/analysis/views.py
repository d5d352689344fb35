"""What a layout operator takes of its input."""

from onnxloop.graph.ir import Node, Value
from onnxloop.graph.symbolic import Dim
from onnxloop.ops.emitter import differ_by_ones
from onnxloop.ops.layout import Reshaping, windows
from onnxloop.ops.table import axis_of, operator_of, succeeds


def flipped_axis(node: Node | None) -> int | None:
    if node is None or node.domain or node.op != "Slice" or not succeeds(windows, node):
        return None
    (axis, window), *others = windows(node).items() or [(0, None)]
    size = node.inputs[0].shape[axis] if window else 0
    return axis if not others and window and window[1:] == (-1, size) else None


def changes_ones(node: Node) -> bool:
    if not isinstance(operator_of(node), Reshaping) or node.inputs[0].shape is None or node.output.shape is None:
        return False
    return differ_by_ones(node.inputs[0].shape, node.output.shape)


def one_row(node: Node) -> tuple[int, Dim] | None:
    """The axis and the position of the single row that the node takes."""
    x: Value = node.inputs[0]
    if node.op == "Gather":
        position = node.inputs[1].item
        return None if position is None or node.output.shape is None else (axis_of(node, 0), position)
    if not succeeds(windows, node):
        return None
    cut = [(axis, window) for axis, window in windows(node).items() if window != (0, 1, x.shape[axis])]
    return (cut[0][0], cut[0][1].start) if len(cut) == 1 and cut[0][1].size == 1 else None
