"""Counters and conditions that only restate the trip count go, which makes a while loop a counted one.

t = 0; while t < T and busy: ...; t += 1   ->   loop(limit T) while busy: t is the step
"""

import functools

import numpy as np

from onnxloop.graph import scalar
from onnxloop.graph.ir import Value, constant
from onnxloop.graph.loop import Carry, Loop
from onnxloop.graph.scalar import INT32, INT64
from onnxloop.graph.symbolic import Dim, Symbol, at_most, ceildiv, maximum, minimum, slope, substitute, symbols
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer, infer_graph, record
from onnxloop.passes.rewriting import Context, after, settle


def count_steps(loop: Loop, build: Builder, context: Context) -> None:
    counters = [(carry, step) for carry in loop.carries if (step := _increment(loop, carry))]
    if counters:
        for carry, step in counters:
            carry.current.replace_with(_advanced(Builder(loop.body), carry.initial, step, loop.index))
            loop.remove_carry(carry.current)
        settle(loop)
        context.done(loop, "replaced counters by the step number")
    if not loop.counted and _tighten_limit(loop, build):
        context.done(loop, "turned the condition into a trip count")
    if counters:
        after(loop, build)
        for carry, step in counters:
            carry.final.replace_with(_advanced(build, carry.initial, step, loop.count))


def _advanced(build: Builder, start: Value, step: int, times: Value) -> Value:
    return build.op("Add", start, build.op("Mul", build.cast(times, start.dtype), constant(step, start.dtype)))


def _increment(loop: Loop, carry: Carry) -> int | None:
    start, now = carry.initial.item, carry.current.item
    if start is None or now is None or carry.current.dtype not in (INT32, INT64) or not loop.keeps_shape(carry):
        return None
    if carry.next.item is not None and isinstance(step := carry.next.item - now, int):
        return step
    if not at_most(0, start) or any(symbol.span for symbol in symbols(start)):
        return None
    # Exporters count through floats, which is exact for a size but not for any integer: try it as a size.
    size = Symbol(origin=(carry.current, None)).dim
    content = np.full(carry.current.shape, scalar.index(size, carry.current.dtype), object)
    record(carry.current, carry.current.dtype, carry.current.shape, content)
    infer_graph(loop.body)
    gain = None if carry.next.item is None else carry.next.item - size
    infer(loop)
    return 1 if gain == 1 else None


def conjuncts(condition: Value) -> list[Value]:
    found, pending = [], [condition]
    while pending:
        value = pending.pop()
        if value.shape == () and (node := value.made_by("And")):
            pending += node.inputs
        elif value.item != 1:
            found.append(value)
    return found


def _margin(condition: Value) -> Dim | None:
    """What is positive exactly when the condition holds."""
    test = None if condition.content is None else condition.content.item()
    if test is None or not scalar.is_comparison(test):
        return None
    return test.args[1].data - test.args[0].data + (test.op == "le")


def _all(build: Builder, conditions: list[Value]) -> Value:
    return functools.reduce(functools.partial(build.op, "And"), conditions) if conditions else constant(True, bool)


def _tighten_limit(loop: Loop, build: Builder) -> bool:
    limit, step = loop.limit.item, loop.step_symbol
    entry, remaining = conjuncts(loop.condition), []
    tests = conjuncts(loop.proceed)
    for test in tests:
        margin = _margin(test)
        rate = None if margin is None else slope(margin, step)
        first = None if margin is None else substitute(margin, {step: 0})
        if limit is None or first is None or not isinstance(rate, int) or rate >= 0 or loop.body.varies(first):
            remaining.append(test)
            continue
        same_test = [value for value in entry if _margin(value) == first - rate]  # as before the first step
        entry = [value for value in entry if value not in same_test]
        limit = minimum(
            limit, ceildiv(maximum(first - rate, 0), -rate) if same_test else ceildiv(maximum(first, 0), -rate) + 1
        )
    if limit is None or (remaining and len(remaining) == len(tests)) or not build.sees(limit):
        return False
    bound = build.size(limit)
    if not remaining and entry:
        bound, entry = build.op("Mul", bound, build.cast(_all(build, entry), INT64)), []
    loop.update(limit=bound, condition=_all(build, entry), proceed=_all(Builder(loop.body), remaining))
    return True
