"""Binds an op of either format to the one function that translates it.

    @op("reduce_sum/sum", "X dim|axis#", keepdim="keep_dim")
    def _sum(build, x, axes, *, keepdim=False): ...

Names are "old/new", "old/" or "/new", or one name for both formats. Operands are listed in the order of Paddle 3, each
with the slots and then the attributes that may hold it instead. One that is nowhere arrives as None.

    X      a tensor or a tensor array; a number or a list in an attribute becomes a constant
    X*     a list of tensors
    axis#  a list of integers, each an int or a one-element tensor

Keyword-only parameters take the attribute of their name, or of the other names that the decorator gives, unless it
is empty. In the old format each op also has the `version` of its file, such as 2006002, or 0.
`out` lists the result slots in the same way, and the function returns one result or a tuple of the first few.
"""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from onnxloop.graph.ir import Constant, Value
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import UnknownError
from onnxloop_converters.paddle.program import DTYPES, PIR, Op
from onnxloop_converters.paddle.scope import TABLE, Scope, Trace
from onnxloop_converters.toolkit.tensors import Position, elements_of, shape_of

Function = TypeVar("Function", bound=Callable[..., Any])
Positions = list[Position]
DType = int | str  # a number in the old format, and a name in Paddle 3

_OTHER_NAMES = {"data_format": "data_layout", "dtype": "out_dtype"}  # in any op
_DTYPES: dict[object, np.dtype] = {key: dtype for code, dtype in DTYPES.items() for key in (code, dtype.name)}


def op(names: str, operands: str = "X", out: str = "Out", **other_names: str) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        keywords = {
            name: [name, *(_OTHER_NAMES | other_names).get(name, "").split()]
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        TABLE.register(*_types(names))(functools.partial(_call, function, operands, keywords, out))
        return function

    return add


def _types(names: str) -> list[str]:
    pairs = [name.split("/") if "/" in name else (name, name) for name in names.split()]
    return [prefix + name for pair in pairs for prefix, name in zip(("", PIR), pair, strict=True) if name]


def _call(
    function: Callable[..., Any], operands: str, keywords: dict[str, list[str]], out: str, scope: Scope, op: Op
) -> None:
    build, start = scope.build, len(scope.build.graph.nodes)
    taken: dict[str | int, list[Value]] = {}

    def read(slot: str | int) -> list[Any]:
        states: list[Any] = [scope[name] for name in op.inputs.get(slot) or op.outputs[slot]]
        if op.differentiated:  # each operand gets a gradient of its own, even if two are one value
            states = taken[slot] = [_own(build, state) for state in states]
        return states

    if unknown := {slot for slot in op.inputs if isinstance(slot, str)}.difference(re.findall(r"\w+", operands)):
        raise UnknownError(f"its input {min(unknown)} is not supported")
    arguments = [_operand(build, op, position, spec, read) for position, spec in enumerate(operands.split())]
    given = {name: value for name, value in op.attrs.items() if value not in ([], "")}
    attrs = {keyword: given[name] for keyword, names in keywords.items() for name in names if name in given}
    if op.type == "sum" and isinstance(arguments[0][0], Value):  # unlike ONNX's, it does not broadcast
        for part in arguments[0]:
            scope.expect_equal(arguments[0][0].shape or (), part.shape or ())
    returned = function(build, *arguments, **attrs)
    results: dict[str, Any] = {}
    for position, (slot, result) in enumerate(zip(out.split(), _as_tuple(returned), strict=False)):
        names = op.outputs.get(position) or op.outputs.get(slot.rstrip("*"))
        if names and result is not None:
            states = result if slot.endswith("*") else [result]
            results |= {name: _as_declared(scope, op, name, state) for name, state in zip(names, states, strict=True)}
    if missing := op.wanted - results.keys():
        raise UnknownError(f"its result {min(missing)!r} is not supported")
    scope.values.update(results)
    if op.differentiated:
        scope.shared.traces[op] = Trace(build.graph.nodes[start:], taken, results)


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _own(build: Builder, state: Any) -> Any:
    if not isinstance(state, Value) or state.dtype.kind != "f":
        return state
    twin = build.op("Identity", state)
    twin.name = state.name
    return twin


def _operand(build: Builder, op: Op, position: int, spec: str, read: Callable[[str | int], list[Any]]) -> Any:
    places = spec.rstrip("*#").split("|")
    in_place = [place for place in places if op.type == "write_to_array" and place in op.outputs]
    slots: list[str | int] = [position, *places]
    slot = next((slot for slot in slots if op.inputs.get(slot) or slot in in_place), None)
    if slot is not None:
        states = read(slot)
        if spec.endswith("#"):
            return [entry for state in states for entry in _entries(build, state)]
        return states if spec.endswith("*") else states[0]
    attribute = next((op.attrs[place] for place in places if place in op.attrs), None)
    if attribute is None or spec.endswith("*"):
        return None
    if spec.endswith("#"):
        return [int(entry) for entry in (attribute if isinstance(attribute, list) else [attribute])]
    return Constant(np.array(float(attribute) if isinstance(attribute, str) else attribute))


def _entries(build: Builder, x: Value) -> Positions:
    if x.array is not None:
        return [int(entry) for entry in x.array.flat]
    x = x if x.dtype.kind == "i" else build.cast(x, np.int64)
    return elements_of(build, x) if shape_of(x) else [x.item if isinstance(x.item, int) else x]


def _as_declared(scope: Scope, op: Op, name: str, state: Any) -> Any:
    """Before version 2.5 there were no scalars, and ops gave one element along one axis instead."""
    declared = scope.shared.variables.get(name)
    if isinstance(state, Value) and state.shape == () and declared and declared.shape == (1,) and op.type != "assign":
        return Constant(state.array.reshape(1)) if state.array is not None else scope.build.unsqueeze(state, [0])
    return state


def dtype_of(given: DType | None, default: Any = None) -> np.dtype:
    if given in (None, -1, "Undefined(ALL_DTYPE)") and default is not None:
        return np.dtype(default)
    if given not in _DTYPES:
        raise UnknownError(f"the element type {given} is not supported")
    return _DTYPES[given]


def known(positions: Sequence[Position] | None) -> list[int]:
    ints = [position for position in positions or () if isinstance(position, int)]
    if len(ints) < len(positions or ()):
        raise UnknownError("an axis or a count is only known at run time")
    return ints


def converted(build: Builder, x: Value, dtype: Any) -> Value:
    """A cast that leaves a constant one."""
    if x.array is None or x.dtype == dtype:
        return build.cast(x, dtype)
    with np.errstate(all="ignore"):
        return Constant(x.array.astype(dtype), x.name)


def number(build: Builder, x: Value, dtype: Any) -> Value:
    """A one-element tensor as a scalar of this type."""
    x = converted(build, x, dtype)
    return build.scalar(x) if x.array is None else Constant(x.array.reshape(()))
