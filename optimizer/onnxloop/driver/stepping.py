"""Calling a one-step graph again and again: what `wrap` and the converters of decoders are built from."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxloop.graph.branch import branches_of, is_if
from onnxloop.graph.clone import clone
from onnxloop.graph.ir import Graph, Value, constant
from onnxloop.graph.loop import Loop
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer

States = dict[str, Value]


class Step(NamedTuple):
    states: States
    proceed: Value  # whether another step follows
    stacked: Sequence[Value] = ()


def call(build: Builder, graph: Graph, feed: Mapping[str, Value]) -> list[Value]:
    """Append a copy of `graph` that shares its weights. Of an If that is fed a constant, only one branch is copied."""
    twins = {value: feed[value.name] for value in graph.inputs if value.name in feed}

    def append(scope: Graph) -> list[Value]:
        for node in scope.live_nodes():
            flag = twins.get(node.inputs[0], node.inputs[0]).array if is_if(node) else None
            if flag is None:
                build.add(clone(node, twins))
            else:
                twins.update(zip(node.outputs, append(branches_of(node)[not flag.item()]), strict=True))
        return [twins.get(value, value) for value in scope.outputs]

    return append(graph)


def iterate(
    build: Builder, limit: Value, start: Step, step: Callable[[Builder, Value, States], Step], name: str
) -> tuple[States, list[Value]]:
    """The last states and the stacked values of a loop of at most `limit` steps.

    `step` gets the step's index and the states. Their sizes may change from step to step, so it must not rely on them.
    """
    loop = Loop(limit, Graph(build.opset, name=f"{name}_step"), name)
    loop.graph = build.graph
    carries = {key: loop.add_carry(initial, key) for key, initial in start.states.items()}
    infer(loop)
    taken = step(Builder(loop.body), loop.index, {key: carry.current for key, carry in carries.items()})
    following = [carry._replace(next=taken.states[key]) for key, carry in carries.items()]
    loop.update(condition=start.proceed, proceed=taken.proceed, carries=following)
    stacks = [loop.add_stack(value) for value in taken.stacked]
    build.add(loop)
    return {key: carry.final for key, carry in carries.items()}, stacks


def best_token(build: Builder, scores: Value, axis: int) -> Value:
    """The first of the highest scores along `axis`, which stays with size 1."""
    return build.op("ArgMax", scores, axis=axis, keepdims=1)


def filled_like(build: Builder, x: Value, fill: Value) -> Value:
    return build.op("Expand", fill, build.op("Shape", x))


def is_one_of(build: Builder, tokens: Value, choices: Sequence[int]) -> Value:
    tests = [build.op("Equal", tokens, constant(choice, tokens.dtype)) for choice in choices]
    if not tests:
        return filled_like(build, tokens, constant(False, bool))
    return functools.reduce(functools.partial(build.op, "Or"), tests)


def end_rows(build: Builder, tokens: Value, ended: Value, ends: Sequence[int], pad: int) -> tuple[Value, Value]:
    """The tokens with `pad` in the rows that had ended, and the rows that have ended now."""
    tokens = build.op("Where", ended, constant(pad, tokens.dtype), tokens)
    return tokens, build.op("Or", ended, is_one_of(build, tokens, ends))


def not_all(build: Builder, flags: Value) -> Value:
    """One boolean, whatever the rank of `flags`."""
    unset = build.op("ReduceSum", build.cast(build.op("Not", flags), np.int32), keepdims=0)
    return build.cast(unset, bool)
