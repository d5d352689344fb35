"""Indexing by the step becomes a sliced input: on any axis, with an offset or a stride, forwards or backwards.

loop { Gather(x, T - 1 - step, axis 1) }   ->   loop(slice Transpose(Flip(x))) { ... }
"""

from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.graph.symbolic import Dim, slope, substitute
from onnxloop.ops.builder import Builder
from onnxloop.ops.layout import windows
from onnxloop.ops.table import axis_of, succeeds
from onnxloop.passes.rewriting import Context


def slice_inputs(loop: Loop, build: Builder, context: Context) -> None:
    for node in loop.body.live_nodes():
        if (
            node.domain
            or node.op not in ("Gather", "Slice")
            or loop.body.defines(x := node.inputs[0])
            or x.shape is None
        ):
            continue
        if not (found := one_row(node)) or not (progression := by_step(loop, found[1])):
            continue
        if not loop.counted:
            context.declined(node, "the loop may stop early")
            continue
        axis = found[0]
        row = loop.add_slice(build.rows(x, axis, *progression, loop.trips))
        node.replace_with(Builder(loop.body).unsqueeze(row, range(axis, axis + node.output.rank - row.rank)))
        context.done(loop, "sliced inputs that were indexed by the step")


def by_step(loop: Loop, position: Dim) -> tuple[Dim, int] | None:
    """`position` as a start known outside the loop and a constant, non-zero stride."""
    stride, start = slope(position, loop.step_symbol), substitute(position, {loop.step_symbol: 0})
    return (start, stride) if isinstance(stride, int) and stride and Builder(loop.graph).sees(start) else None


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
