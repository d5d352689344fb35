"""A carry that never changes becomes a capture, and carries that always agree become one.

loop(w) { ...; next w = w }                    ->   loop { ... reads the outer w }
done = false; while not done: done |= stop     ->   while not stop
"""

from onnxloop.graph.ir import TENSOR, Value, constant, is_plain
from onnxloop.graph.loop import Carry, Loop
from onnxloop.ops.builder import Builder
from onnxloop.passes.cleanup.scalars import scalar_carries
from onnxloop.passes.loops.counters import conjuncts
from onnxloop.passes.loops.packed_states import unpack_states
from onnxloop.passes.rewriting import Context


def simplify_carries(loop: Loop, build: Builder, context: Context) -> None:
    recorded = context.changes
    scalar_carries(loop, build, context)
    _decide_flags(loop, context)
    _restart_unread(loop, build, context)
    position = 0
    while position < len(loop.carries):
        carry = loop.carries[position]
        twin = next((c for c in loop.carries[:position] if (c.initial, c.next) == (carry.initial, carry.next)), None)
        if carry.next in (carry.current, carry.initial):
            _replace(loop, carry, carry._replace(current=carry.initial, final=carry.initial))
            context.done(loop, "captured carries that never change")
        elif twin:
            _replace(loop, carry, twin)
            context.done(loop, "merged carries that always agree")
        else:
            position += 1
    if context.changes == recorded:  # else the facts are out of date
        unpack_states(loop, build, context)


def _replace(loop: Loop, carry: Carry, other: Carry) -> None:
    loop.remove_carry(carry.current)
    carry.current.replace_with(other.current)
    carry.final.replace_with(other.final)


def _implied(condition: Value) -> dict[Value, bool]:
    """The flags whose values follow from `condition` being true."""
    known = dict.fromkeys(conjuncts(condition), True)
    return known | {negation.inputs[0]: False for test in known if (negation := test.made_by("Not"))}


def _decide_flags(loop: Loop, context: Context) -> None:
    """A flag whose change ends the loop has the same value at the start of every step."""
    at_first, later = _implied(loop.condition), _implied(loop.proceed)
    for initial, current, following, _ in loop.carries:
        flag = later.get(following)
        if flag is not None and current.users and current.shape == () and at_first.get(initial, initial.item) == flag:
            current.replace_with(constant(flag, bool))
            context.done(loop, "decided flags that the condition implies")


def _restart_unread(loop: Loop, build: Builder, context: Context) -> None:
    """Exporters start a value that is only assigned in the body from a placeholder. Any other start will do."""
    for position, carry in enumerate(loop.carries if loop.always_runs else ()):
        if carry.current.users or carry.current.type != TENSOR:
            continue
        carries, shape = loop.carries, loop.body.outer_shape(carry.next)
        twin = next((other for other in carries if other.next is carry.next and other.current.users), None)
        if twin:
            initial = twin.initial
        elif shape is not None and shape != carry.initial.shape and is_plain(carry.next.dtype) and build.sees(*shape):
            initial = build.full(shape, 0, carry.next.dtype)
            if initial.shape != shape:
                continue
        else:
            continue
        carries[position] = carry._replace(initial=initial)
        loop.update(carries=carries)
        context.done(loop, "replaced placeholders that no step reads")
