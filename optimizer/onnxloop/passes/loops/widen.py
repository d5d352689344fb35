"""A state that the first step broadcasts starts out broadcast, so that it has one shape throughout.

h = h0[1,H];  loop { h = f(h + x[B,H]) }   ->   h = Expand(h0, [B,H]);  loop { ... }
"""

from onnxloop.graph.ir import TENSOR, Graph, Node, Value, is_plain
from onnxloop.graph.loop import Carry, Loop
from onnxloop.graph.symbolic import Shape, minimum, symbols
from onnxloop.ops.builder import Builder
from onnxloop.ops.elementwise import broadcast_shapes
from onnxloop.ops.infer import infer, infer_graph, record
from onnxloop.ops.table import operator_of, replaced
from onnxloop.passes.loops.zero_steps import takes_a_step
from onnxloop.passes.rewriting import Context, after


def widen_carries(loop: Loop, build: Builder, context: Context) -> None:
    tensors = [c for c in loop.carries if c.current.type == TENSOR and is_plain(c.current.dtype)]
    carries = [c for c in tensors if c.initial.shape is not None]
    if all(map(loop.keeps_shape, carries)):
        return
    first = _shapes_given(loop, {carry.current: carry.initial.shape for carry in carries})
    wide = {c.current: first[c.next] for c in carries if _broadcasts(loop, c.initial.shape, first.get(c.next))}
    infer(loop)
    # From here on, carries that grow keep their own symbols, so that nothing is proven from their first size.
    narrow = {carry.current: carry.initial.shape for carry in carries if carry.current in wide}
    before, later = _shapes_given(loop, narrow), _shapes_given(loop, wide)
    infer(loop)
    changing = [carry for carry in carries if wide.get(carry.current, carry.initial.shape) != carry.initial.shape]
    if not changing or any(later[c.next] != wide[c.current] for c in carries if c.current in wide):
        return
    if any(before[value] != later[value] for value in loop.body.outputs if value in before):
        return
    for node in loop.body.walk():
        for position, value in enumerate(node.inputs):
            if (
                value in before
                and before[value] != later[value]
                and _tells_apart(node, position, before[value], later[value])
            ):
                context.declined(node, "it would notice if a state were broadcast before the first step")
                return
    loop.update(carries=[_widened(loop, c, wide[c.current], build) if c in changing else c for c in loop.carries])
    context.done(loop, "broadcast states before the first step")
    after(loop, build)
    for carry in changing if not loop.always_runs else ():
        start = len(build.graph.nodes)
        result = _narrowed(loop, carry, wide[carry.current], build)
        carry.final.replace_with(result, keep=[part for node in build.graph.nodes[start:] for part in _readers(node)])


def _readers(node: Node) -> list[Node | Graph]:
    return [node, *node.bodies]


def _can_clash(narrow: Shape, wide: Shape) -> bool:
    return any(small not in (1, large) for small, large in zip(narrow, wide, strict=True))


def _widened(loop: Loop, carry: Carry, wide: Shape, build: Builder) -> Carry:
    if loop.always_runs or not _can_clash(carry.initial.shape, wide):
        return carry._replace(initial=build.expand(carry.initial, wide))
    (initial,) = build.choose(
        takes_a_step(loop, build),
        lambda inside: [inside.expand(carry.initial, wide)],
        lambda inside: [inside.full(wide, 0, carry.initial.dtype)],
    )
    return carry._replace(initial=initial)


def _narrowed(loop: Loop, carry: Carry, wide: Shape, build: Builder) -> Value:
    """The final state after any step, else the narrow initial one, of which an empty wide one keeps nothing."""
    if _can_clash(carry.initial.shape, wide):
        return build.choose(takes_a_step(loop, build), lambda _: [carry.final], lambda _: [carry.initial])[0]
    result, ran = carry.final, minimum(loop.trips, 1)
    for axis, (small, large) in enumerate(zip(carry.initial.shape, wide, strict=True)):
        if small != large:
            initial = build.expand(carry.initial, replaced(result.shape, axis, small))
            result = build.slice(build.concat([initial, result], axis), axis, ran * small, small + ran * large)
    return result


def _broadcasts(loop: Loop, initial: Shape, shape: Shape | None) -> bool:
    if shape is None or len(shape) != len(initial) or loop.body.varies(*shape):
        return False
    fixed = [(a, b) for a, b in zip(initial, shape, strict=True) if not symbols(a, b)]
    return broadcast_shapes(initial, shape) == shape and all(a in (1, b) for a, b in fixed)


def _shapes_given(loop: Loop, assumed: dict[Value, Shape]) -> dict[Value, Shape]:
    for value, shape in assumed.items():
        record(value, value.dtype, shape)
    infer_graph(loop.body)
    values = [*loop.body.inputs, *loop.body.captures(), *(value for node in loop.body.walk() for value in node.outputs)]
    return {value: value.shape for value in values}


def _tells_apart(node: Node, position: int, narrow: Shape | None, wide: Shape | None) -> bool:
    if narrow is None or wide is None or len(narrow) != len(wide) or any(v.shape is None for v in node.inputs if v):
        return True
    return any(operator_of(node).mixes(node, position, axis) for axis in range(len(wide)) if narrow[axis] != wide[axis])
