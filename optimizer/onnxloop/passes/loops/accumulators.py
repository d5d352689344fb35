"""A tensor that a loop only grows or fills, one row a step, becomes a stacked output.

loop { ys = Concat(ys, y) }       ->   Concat(ys0, loop { stack y })
loop { out[:, step] = y }         ->   Transpose(loop { stack y })
"""

from collections.abc import Callable

from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Carry, Loop
from onnxloop.graph.symbolic import Shape, Symbol, at_most, stride_of, substitute, within
from onnxloop.ops.builder import Builder
from onnxloop.ops.elements import KnownElements, has_plain_facts
from onnxloop.ops.indexing import Scatter
from onnxloop.ops.table import UnknownError, replaced
from onnxloop.passes.loops.read_back import Writes, replace_last_rows, replace_reads
from onnxloop.passes.loops.sequences import can_concatenate, concatenated
from onnxloop.passes.rewriting import Context, after

_INDEX_DEPTH = 16  # how many nodes exporters may spend on building the indices
_READ_BACK = "the body reads what it has accumulated"
Assemble = Callable[[Value, Builder], Value]  # from the stacked rows to the carry's final value


def stack_accumulators(loop: Loop, build: Builder, context: Context) -> None:
    found = []
    for current in [carry.current for carry in loop.carries]:
        carry = next(carry for carry in loop.carries if carry.current is current)  # as the rewrites so far left it
        node = carry.next.made_by("Concat", "ScatterND", "ScatterElements")
        if not node or node.graph is not loop.body or carry.current not in node.inputs:
            continue
        try:
            if carry.current in loop.body.outputs or loop.body.outputs.count(carry.next) > 1:
                raise UnknownError(_READ_BACK)
            row, assemble = (_grown if node.op == "Concat" else _filled)(loop, carry, node, build)
        except UnknownError as reason:
            context.declined(node, str(reason))
            continue
        found.append((carry.final, loop.add_stack(row), assemble))
        loop.remove_carry(carry.current)
        node.remove()
    if found:
        after(loop, build)
        for final, rows, assemble in found:
            final.replace_with(assemble(rows, build))
        context.done(loop, "stacked what was accumulated in a tensor")


def _is_read(carry: Carry) -> bool:
    return len(carry.current.users) > 1 or len(carry.next.users) > 1


def _grown(loop: Loop, carry: Carry, node: Node, outside: Builder) -> tuple[Value, Assemble]:
    added, axis = [value for value in node.inputs if value is not carry.current], node.attrs["axis"]
    shape = loop.body.outer_shape(added[0]) if len(added) == 1 and len(node.inputs) == 2 else None
    if not shape or not can_concatenate(shape, axis, loop.graph.opset):
        raise UnknownError("what is appended may differ in shape")
    axis, initial = axis % len(shape), carry.initial.shape
    if initial is None or not (
        loop.always_runs or replaced(initial, axis) == replaced(shape, axis) or at_most(1, initial[axis])
    ):
        raise UnknownError("after zero steps the result might have another shape")
    behind = node.inputs[0] is carry.current
    if _is_read(carry) and not (behind and replace_last_rows(loop, carry, axis, added[0], outside)):
        raise UnknownError(_READ_BACK)

    def assemble(rows: Value, build: Builder) -> Value:
        parts = [carry.initial, concatenated(rows if behind else build.flip(rows), axis, build)]
        return build.concat(parts if behind else parts[::-1], axis)

    return node.inputs[behind], assemble


def written_row(loop: Loop, node: Node) -> Writes:
    """Where a scatter writes one whole row a step. Raises UnknownError if it does anything else."""
    data, _, updates = node.inputs
    if not has_plain_facts(node) or node.attrs.get("reduction", "none") != "none" or loop.body.varies(*data.shape):
        raise UnknownError("the scatter is not a plain write into a tensor of fixed shape")
    at: Shape = tuple(0 if size == 1 else Symbol(limit=size).dim for size in updates.shape)
    target = Scatter().targets(node, KnownElements(_INDEX_DEPTH))(at)
    moving = [axis for axis, position in enumerate(target) if stride_of(position, loop.step_symbol) != 0]
    if len(moving) == 1:
        (axis,) = moving
        direction, start = stride_of(target[axis], loop.step_symbol), substitute(target[axis], {loop.step_symbol: 0})
        spans = [
            pair for pair in zip(replaced(target, axis), replaced(data.shape, axis), strict=True) if pair != (0, 1)
        ]
        whole = spans == [pair for pair in zip(at, updates.shape, strict=True) if pair != (0, 1)]
        if whole and direction in (1, -1) and Builder(loop.graph).sees(start):
            return Writes(axis, start, 1 if direction == 1 else -1)
    raise UnknownError("the scatter does not write one whole new row a step")


def _filled(loop: Loop, carry: Carry, node: Node, outside: Builder) -> tuple[Value, Assemble]:
    if node.inputs[0] is not carry.current or carry.current in node.inputs[1:]:
        raise UnknownError(_READ_BACK)
    axis, start, direction = writes = written_row(loop, node)
    if _is_read(carry) and not replace_reads(loop, carry, writes, node.inputs[2], outside):
        raise UnknownError(_READ_BACK)
    size = carry.current.shape[axis]
    proven = within(start + direction * loop.step_symbol.dim, size) and at_most(start, size)

    def assemble(rows: Value, build: Builder) -> Value:
        if not proven or (direction < 0 and start != size - 1):  # a scatter fails where the original would
            indices = build.unsqueeze(build.range(start, direction, loop.trips), [1])
            return build.move_axis(
                build.op("ScatterND", build.move_axis(carry.initial, axis, 0), indices, rows), 0, axis
            )
        low = start if direction > 0 else size - loop.trips
        written = build.move_axis(rows if direction > 0 else build.flip(rows), 0, axis)
        before = [] if low == 0 else [build.slice(carry.initial, axis, 0, low)]
        behind = [] if low + loop.trips == size else [build.slice(carry.initial, axis, low + loop.trips, size)]
        return build.concat([*before, written, *behind], axis)

    return Builder(loop.body).reshape(node.inputs[2], replaced(carry.current.shape, axis)), assemble
