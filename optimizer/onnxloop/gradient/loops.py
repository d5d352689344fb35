"""The backward loop of a loop: it runs as many steps, from the last to the first.

loop(slice x) { h = f(h @ W, x); stack h }
    ->   loop(slice Flip(saved), Flip(h.grad)) { g = f'(...); stack g; carry g @ W^T };  W.grad = saved^T @ Flip(gs)
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from onnx.helper import np_dtype_to_tensor_dtype

from onnxloop.gradient.saving import fewest_saved, needs, recompute, require_tensor
from onnxloop.gradient.step_sums import Later, StepSums
from onnxloop.gradient.sums import Parts, total
from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.graph.order import sort_nodes
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer, joined_shape, record
from onnxloop.passes.rewriting import after, settle

Sweep = Callable[[Sequence[Node], Iterable[tuple[Value, Value]], Builder], Parts]


def reverse_loop(
    forward: Loop, given: Mapping[Value, Value], path: set[Value], sweep: Sweep, build: Builder
) -> list[tuple[Value, Value]]:
    """From the gradients of some results, a part of the gradient of each value on the path that the loop reads."""
    backward = Loop(build.size(forward.trips), Graph(build.opset), f"{forward.name}.grad")
    backward.graph = build.graph
    inside = Builder(backward.body)
    carries = [carry for carry in forward.carries if carry.current in path]
    states = [
        backward.add_carry(given.get(c.final) or total([], c.final, build).value, f"{c.current.name}.grad")
        for c in carries
    ]
    seeds = [(carry.next, state.current) for carry, state in zip(carries, states, strict=True)]
    sums = StepSums(forward, backward, build)
    for row, rows in forward.stacks:
        if rows in given:
            seeds.append((row, seed := backward.add_slice(build.flip(given[rows]))))
            sums.stored[seed] = given[rows]
    infer(backward)
    for carry, state in zip(carries, states, strict=True):  # so far they seem to keep their first shape
        if not forward.keeps_shape(carry):
            record(state.current, state.current.dtype, joined_shape(state.current.shape, carry.next.shape))
    captured = [value for value in forward.body.captures() if value in path]
    parts = sweep(forward.body.live_nodes(), seeds, inside)

    for carry, state in zip(carries, states, strict=True):
        backward.set_next(state.current, total(parts[carry.current], carry.current, inside).value)
    later: list[tuple[Value, Later]] = [
        (source, sums.rows(total(parts[row], row, inside).value)) for source, row in forward.slices if parts[row]
    ]
    later += sums.totals({value: parts[value] for value in captured})

    needed = needs(forward.body, backward.body)
    saved = fewest_saved(forward, needed)
    sums.stored |= _stack(forward, saved)
    recompute(forward.body, backward.body, needed, _restore(forward, backward, saved, sums.stored, build))
    after(backward, build)
    starts = [
        (carry.initial, state.final) for carry, state in zip(carries, states, strict=True) if carry.initial in path
    ]
    return starts + [(value, finish().value) for value, finish in later]


def _stack(forward: Loop, saved: Sequence[Value]) -> dict[Value, Value]:
    """The saved values that keep their shape, at all steps."""
    stored = {part.element: part.source for part in forward.slices}
    for value in saved:
        require_tensor(value)
        if value not in stored and value is not forward.index and forward.body.outer_shape(value) is not None:
            stored[value] = forward.add_stack(value)
    settle(forward)
    return stored


def _restore(
    forward: Loop, backward: Loop, saved: Sequence[Value], stored: Mapping[Value, Value], build: Builder
) -> dict[Value, Value]:
    """The twin of each saved value in the backward body."""
    inside = Builder(backward.body)
    step = inside.op("Sub", build.size(forward.trips - 1), backward.index)
    restored = {}
    for value in saved:
        if value is forward.index:
            restored[value] = step
        elif value in stored:
            restored[value] = backward.add_slice(build.flip(stored[value]))
        else:
            items, shapes = _collect(forward, value)
            shape = backward.add_slice(build.flip(shapes))
            restored[value] = inside.op("Reshape", inside.op("SequenceAt", items, step), shape, allowzero=1)
    return restored


def _collect(forward: Loop, value: Value) -> tuple[Value, Value]:
    """A value whose shape changes, as a sequence; and its shapes, since a sequence does not tell even the rank."""
    outside, inside = Builder(forward.graph), Builder(forward.body)
    items = forward.add_carry(
        outside.op("SequenceEmpty", dtype=np_dtype_to_tensor_dtype(value.dtype)), f"{value.name}_items"
    )
    settle(forward)
    forward.set_next(items.current, inside.op("SequenceInsert", items.current, value))
    shapes = forward.add_stack(inside.op("Shape", value))
    sort_nodes(forward.graph)
    settle(forward)
    return items.final, shapes
