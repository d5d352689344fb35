"""Counters and conditions that only restate the trip count go, which makes a while loop a counted one.

t = 0; while t < T and busy: ...; t += 1   ->   loop(limit T) while busy: t is the step

Strides and the limit are guessed as if integers never wrapped around, and then proven by induction over the steps.
"""

import functools
from typing import NamedTuple

import numpy as np

from onnxloop.graph import scalar
from onnxloop.graph.ir import Value, constant
from onnxloop.graph.loop import UNLIMITED, Carry, Loop
from onnxloop.graph.scalar import INT32, INT64
from onnxloop.graph.symbolic import Call, Dim, Symbol, atoms_of, ceildiv, maximum, minimum, stride_of, substitute
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer, infer_anew, record
from onnxloop.passes.rewriting import Context, after, settle

Strides = dict[Carry, int]


class Exit(NamedTuple):
    """When a loop ends: at `limit`, or once one of the tests fails."""

    limit: Dim
    entry: list[Value]  # before the first step
    proceed: list[Value]  # after each


def count_steps(loop: Loop, build: Builder, context: Context) -> None:
    carries = [carry for carry in loop.carries if _is_integer(loop, carry)]
    if loop.limit.item is None or (loop.counted and not carries):
        return
    with scalar.ignoring_overflow():
        infer_anew(loop.body)
        strides = {carry: stride for carry in carries if (stride := _gain(carry))}
        guess = _exit(loop, _suppose(loop, loop.limit.item, strides))
    exit_, counters = _proven(loop, guess, strides, build)
    if guess and not exit_:
        context.declined(loop, "its counter or its trip count may overflow")
    infer_anew(loop.body)  # so that no guess outlives this rule
    infer(loop)
    counters |= {carry: stride for carry, stride in strides.items() if _only_adds(carry)}  # these wrap alike
    if exit_:
        _set_exit(loop, exit_, build)
        context.done(loop, "turned the condition into a trip count")
    if counters:
        for carry, stride in counters.items():
            carry.current.replace_with(_advanced(Builder(loop.body), carry.initial, stride, loop.index))
            loop.remove_carry(carry.current)
        settle(loop)
        context.done(loop, "replaced counters by the step number")
        after(loop, build)
        for carry, stride in counters.items():
            carry.final.replace_with(_advanced(build, carry.initial, stride, loop.count))


def _is_integer(loop: Loop, carry: Carry) -> bool:
    return carry.initial.item is not None and carry.current.dtype in (INT32, INT64) and loop.keeps_shape(carry)


def _gain(carry: Carry) -> int:
    now, following = carry.current.item, carry.next.item
    gain = 0 if now is None or following is None else following - now
    return gain if isinstance(gain, int) and scalar.fits(gain, carry.current.dtype) else 0


def _only_adds(carry: Carry) -> bool:
    node = carry.next.made_by("Add", "Sub")
    return node is not None and carry.current in node.inputs and any(value.ints for value in node.inputs)


def _advanced(build: Builder, start: Value, stride: int, times: Value) -> Value:
    return build.op("Add", start, build.op("Mul", build.cast(times, start.dtype), constant(stride, start.dtype)))


def _at(carry: Carry, stride: int, step: Dim) -> Dim:
    assert carry.initial.item is not None
    return carry.initial.item + stride * step


def _suppose(loop: Loop, limit: Dim, strides: Strides) -> Symbol:
    """Infer the body at a step below `limit` at which each counter has its stride's value. Returns that step."""
    step = Symbol("step", origin=(loop.index, None), limit=None if limit == UNLIMITED else limit)
    numbers = {carry.current: carry.current.symbol(None).dim for carry in loop.carries if _is_integer(loop, carry)}
    known = {carry.current: _at(carry, stride, step.dim) for carry, stride in strides.items()}
    for value, number in (numbers | known | {loop.index: step.dim}).items():
        record(value, value.dtype, value.shape, np.full(value.shape, scalar.index(number, value.dtype), object))
    infer_anew(loop.body)
    return step


def _proven(loop: Loop, guess: Exit | None, strides: Strides, build: Builder) -> tuple[Exit | None, Strides]:
    """The guessed exit, if it holds, and the counters that are exact at every step."""
    assert loop.limit.item is not None
    if guess and build.sees(guess.limit) and _is_computable(guess.limit):
        step, exact = _exact_counters(loop, guess.limit, strides)
        if _exit(loop, step) == guess:
            return guess, exact
    return None, _exact_counters(loop, loop.limit.item, strides)[1]


def _exact_counters(loop: Loop, limit: Dim, strides: Strides) -> tuple[Symbol, Strides]:
    while True:
        step = _suppose(loop, limit, strides)
        kept = {c: stride for c, stride in strides.items() if c.next.item == _at(c, stride, step.dim + 1)}
        if kept == strides:
            return step, kept
        strides = kept


def _is_computable(dim: Dim) -> bool:
    parts = (argument for atom in atoms_of(dim) if isinstance(atom, Call) for argument in atom.arguments)
    return scalar.fits(dim, INT64) and all(map(_is_computable, parts))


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


def _exit(loop: Loop, step: Symbol) -> Exit | None:
    """With the tests that only bound `step` moved into the limit; None if that changes nothing."""
    limit, entry, tests, remaining = loop.limit.item, conjuncts(loop.condition), conjuncts(loop.proceed), []
    assert limit is not None
    for test in tests:
        margin = _margin(test)
        rate = None if margin is None else stride_of(margin, step)
        first = None if margin is None else substitute(margin, {step: 0})
        if first is None or not isinstance(rate, int) or rate >= 0 or loop.body.varies(first):
            remaining.append(test)
            continue
        same_test = [value for value in entry if _margin(value) == first - rate]  # as before the first step
        entry = [value for value in entry if value not in same_test]
        limit = minimum(limit, ceildiv(maximum(first - rate, 0 if same_test else 1), -rate))
    return Exit(limit, entry, remaining) if len(remaining) < len(tests) or (entry and not tests) else None


def _set_exit(loop: Loop, exit_: Exit, build: Builder) -> None:
    limit, entry = build.size(exit_.limit), exit_.entry
    if entry and not exit_.proceed:
        limit, entry = build.op("Mul", limit, build.cast(_all(build, entry), INT64)), []
    loop.update(limit=limit, condition=_all(build, entry), proceed=_all(Builder(loop.body), exit_.proceed))


def _all(build: Builder, conditions: list[Value]) -> Value:
    return functools.reduce(functools.partial(build.op, "And"), conditions) if conditions else constant(True, bool)
