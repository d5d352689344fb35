"""`if` becomes If and `while` becomes Loop, each with the live variables that its blocks overwrite as results."""

import math
from collections.abc import Sequence

import numpy as np

from onnxloop.graph.ir import Constant, Value
from onnxloop.graph.symbolic import Shape
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import UnknownError
from onnxloop_converters.paddle.program import Block, Op
from onnxloop_converters.paddle.scope import TABLE, Scope
from onnxloop_converters.toolkit.arrays import TensorArray
from onnxloop_converters.toolkit.control import State, branch, while_loop

_UNDEFINED = 1.77113e27  # what Paddle puts into a variable that is not assigned yet


@TABLE.register("copy")
def _copy(scope: Scope, op: Op) -> None:
    pairs = zip(op.outputs["Out"], op.inputs["X"], strict=True)
    scope.values.update({target: scope[source] for target, source in pairs if target in op.wanted})


def _after(scope: Scope, block: Block, names: Sequence[str]) -> list[State | None]:
    """What the variables around a block hold once it has run."""
    before = dict(scope.values) if block.private.intersection(names) else {}
    scope.run(block)
    return [(before if name in block.private else scope.values).get(name) for name in names]


def _flag(scope: Scope, name: str) -> Value:
    return scope.build.cast(scope.tensor(name), bool)


def _is_unset(state: State | None) -> bool:
    array = state.array if isinstance(state, Value) else None
    return state is None or (
        array is not None and array.size == 1 and math.isclose(array.item(), _UNDEFINED, rel_tol=1e-6)
    )


def _fitted(build: Builder, state: State | None, model: State | None) -> State:
    """`state` with the type and the rank of `model`, where it has none yet or broadcasts to them."""
    if isinstance(model, TensorArray):
        if not isinstance(state, TensorArray) or (state.blank and state.rows.dtype != model.rows.dtype):
            return TensorArray.empty(build, model.rows.dtype)
    elif model is not None and _is_unset(state) and not _is_unset(model):
        shape: Shape = tuple(size if build.sees(size) else 1 for size in model.shape or ())
        return build.full(shape, 0, model.dtype)
    elif isinstance(state, Value) and model is not None and not _is_unset(model):
        state = build.cast(state, model.dtype) if np.can_cast(state.dtype, model.dtype, "same_kind") else state
        if state.shape is not None and model.shape is not None:
            if set(state.shape) <= {1}:
                return build.reshape(state, (1,) * model.rank)
            return build.unsqueeze(state, range(model.rank - state.rank))
    return Constant(np.array([_UNDEFINED], np.float32)) if state is None else state


@TABLE.register("if")
def _if(scope: Scope, op: Op) -> None:
    names = sorted(op.wanted)
    builders: list[Builder] = []
    results: list[list] = []

    def side(build: Builder) -> list[State]:
        results.append(_after(scope.inner(build), op.blocks[len(results)], names))
        builders.append(build)
        if len(results) == 2:  # only now can the two be made alike
            for position, (a, b) in enumerate(zip(*results, strict=True)):
                if _is_unset(b) or _is_blank(b) or (not _is_unset(a) and _is_narrower(b, a)):
                    b = _fitted(builders[1], b, a)
                a = _fitted(builders[0], a, b)
                results[0][position], results[1][position] = a, _fitted(builders[1], b, a)
        return results[-1]

    scope.assign(names, branch(scope.build, _flag(scope, op.inputs["Cond"][0]), side, side))


def _is_blank(state: State | None) -> bool:
    return isinstance(state, TensorArray) and state.blank


def _is_narrower(a: State | None, b: State | None) -> bool:
    if not isinstance(a, Value) or not isinstance(b, Value):
        return False
    return a.dtype.itemsize < b.dtype.itemsize or len(a.shape or ()) < len(b.shape or ())


def _form(state: State | None) -> tuple[str, int | None]:
    if isinstance(state, TensorArray):
        return f"array of {state.rows.dtype}", None
    return ("", None) if state is None else (str(state.dtype), None if state.shape is None else state.rank)


class _RefitError(Exception):
    """A draft of the body has shown that the first values need other types or ranks."""


@TABLE.register("while")
def _while(scope: Scope, op: Op) -> None:
    (condition,), names = op.inputs["Condition"], sorted(op.wanted)
    initials = [_fitted(scope.build, scope.values.get(name), None) for name in names]

    def step(build: Builder, states: list[State]) -> tuple[Value, list[State]]:
        inside = scope.inner(build, dict(zip(names, states, strict=True)))
        nexts = [_fitted(build, state, None) for state in _after(inside, op.blocks[0], names)]
        refitted = False
        for position, (initial, following) in enumerate(zip(initials, nexts, strict=True)):
            if _form(initial) != _form(following):
                fitted = _fitted(scope.build, initial, following)
                refitted |= _form(fitted) != _form(initial)
                initials[position] = fitted
        if refitted and build.graph.parent:
            build.graph.parent.remove()
            raise _RefitError
        return _flag(inside, condition), nexts

    for _ in range(2 * len(names) + 1):
        try:
            finals = while_loop(scope.build, _flag(scope, condition), initials, step, _loop_name(op))
        except _RefitError:
            continue
        return scope.assign(names, finals)
    raise UnknownError("the types of its variables do not settle")


def _loop_name(op: Op) -> str:
    return f"while:{op.inputs['Condition'][0]}"
