"""States that each step unpacks from one tensor and packs again are carried one by one.

loop(s) { h = s[0]; c = s[1]; ...; next s = Concat(Unsqueeze(h'), Unsqueeze(c')) }   ->   loop(h, c) { ... }
"""

import itertools

from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Carry, Loop
from onnxloop.graph.symbolic import Dim
from onnxloop.ops.builder import Builder
from onnxloop.ops.emitter import differ_by_ones
from onnxloop.ops.infer import record
from onnxloop.ops.layout import Reshaping, Split, windows
from onnxloop.ops.table import axis_of, operator_of, succeeds
from onnxloop.passes.rewriting import Context, after

Span = tuple[Dim, Dim]  # start and end along the packed axis


def unpack_states(loop: Loop, build: Builder, context: Context) -> None:
    for carry in loop.carries:
        if not (concat := carry.next.made_by("Concat")) or not loop.keeps_shape(carry) or not carry.current.users:
            continue
        axis, parts = axis_of(concat, 0), concat.inputs
        if not _are_slabs(parts, carry.current, axis):
            continue
        ends = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
        spans = list(itertools.pairwise(ends))
        readers = [user for user in carry.current.users if isinstance(user, Node) and user.graph is loop.body]
        taken = {reader: _spans_taken(reader, carry.current, axis) for reader in readers}
        exact = all(found and set(found) <= set(spans) for found in taken.values())
        if exact and len(readers) == len(carry.current.users):
            _unpack(loop, carry, axis, dict(zip(spans, parts, strict=True)), taken, build)
            context.done(loop, "carried packed states one by one")
            return


def _are_slabs(parts: list[Value], whole: Value, axis: int) -> bool:
    """Whether each part is proven to be a fixed number of whole rows."""
    if any(part.shape is None for part in parts):
        return False
    sizes = [part.shape[axis] for part in parts]
    others = {part.shape[:axis] + part.shape[axis + 1 :] for part in [*parts, whole]}
    return len(others) == 1 and all(isinstance(size, int) and size > 0 for size in sizes)


def _bare(value: Value) -> Value:
    """`value` before it was given further axes of size 1."""
    if (node := value.producer) and isinstance(operator_of(node), Reshaping):
        source = node.inputs[0]
        if source.shape is not None and source.rank < value.rank and differ_by_ones(source.shape, value.shape):
            return source
    return value


def _spans_taken(node: Node, packed: Value, axis: int) -> list[Span] | None:
    """For each output of `node`, the span that it is, but for axes of size 1."""
    if node.domain or node.input(0) is not packed or packed in node.inputs[1:]:
        return None
    if any(not value or value.shape is None for value in node.outputs):
        return None
    if node.op == "Gather" and axis_of(node, 0) == axis and isinstance(row := node.inputs[1].item, int):
        row += packed.shape[axis] * (row < 0)
        return [(row, row + 1)]
    if node.op == "Split" and axis_of(node, 0) == axis and succeeds(Split().sizes, node):
        return list(itertools.pairwise(itertools.accumulate(Split().sizes(node), initial=0)))
    if node.op == "Slice" and succeeds(windows, node) and set(windows(node)) == {axis}:
        start, step, size = windows(node)[axis]
        return [(start, start + size)] if step == 1 else None
    return None


def _unpack(
    loop: Loop, carry: Carry, axis: int, parts: dict[Span, Value], taken: dict[Node, list[Span] | None], build: Builder
) -> None:
    inside, shapes = Builder(loop.body), [part.shape for part in parts.values()]
    states: dict[Span, Carry] = {}
    for span, part in parts.items():
        initial = build.reshape(build.slice(carry.initial, axis, *span), _bare(part).shape)
        states[span] = loop.add_carry(initial, carry.current.name)
        loop.set_next(states[span].current, _bare(part))
        record(states[span].current, initial.dtype, initial.shape)
    for reader, spans in taken.items():
        pairs = zip(spans or (), reader.outputs, strict=True)
        reader.replace_with(*(inside.reshape(states[span].current, value.shape) for span, value in pairs))
    loop.remove_carry(carry.current)
    after(loop, build)
    finals = [build.reshape(state.final, shape) for state, shape in zip(states.values(), shapes, strict=True)]
    carry.final.replace_with(build.concat(finals, axis))
