"""Reductions as the frameworks compute them. ONNX Runtime's drop a NaN, and take integers through float64."""

import functools
import math
from collections.abc import Callable, Sequence

from onnxloop.graph.ir import Value
from onnxloop.graph.scalar import BOOL, INT64
from onnxloop.graph.symbolic import maximum, product
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import wrap_axis
from onnxloop_converters.toolkit.control import scan
from onnxloop_converters.toolkit.formulas import Term
from onnxloop_converters.toolkit.tensors import rank_of, reduce, shape_of

Reducer = Callable[[str, Value], Value]  # applies one of ONNX's reductions along the wanted axes
_MOST_UNROLLED = 16  # factors


def reduction(build: Builder, op: str, x: Value, axes: Sequence[int], keep: bool = False) -> Value:
    if not axes:
        return x
    if op == "ReduceProd" and x.dtype.kind in "iu" and x.shape is not None:
        return _integer_product(build, x, axes, keep)
    if op == "ReduceMean" and x.dtype == INT64 and x.shape is not None:
        return integer_mean(build, x, axes, keep)
    return reduction_by(build, op, x, lambda kind, value: reduce(build, kind, value, axes, keep))


def reduction_by(build: Builder, op: str, x: Value, reducer: Reducer) -> Value:
    """For axes that need not be known."""
    if op in ("ReduceMax", "ReduceMin") and x.dtype.kind == "f":
        has_nan = Term(build, reducer("ReduceSum", build.op("Abs", x)))("IsNaN")
        return Term(build, x).like(math.nan).where(has_nan, Term(build, reducer(op, x))).value
    if op != "ReduceSum" or x.dtype.kind not in "iu" or x.dims is not None:
        return reducer(op, x)
    cast = x.made_by("Cast")
    source = cast.inputs[0].dtype if cast and cast.inputs[0].dtype.kind != "f" else x.dtype
    if source == BOOL or (x.dtype == INT64 and source.itemsize < 8):
        return reducer(op, x)
    if x.dtype.itemsize < 8:  # the cast back wraps
        return build.cast(reducer(op, build.cast(x, INT64)), x.dtype)
    high = Term(build, x) / 2**32  # float64 holds the sum of each half
    highs, lows = (Term(build, reducer(op, half.value)) for half in (high, Term(build, x) - high * 2**32))
    return (highs * 2**32 + lows).value


def integer_mean(build: Builder, x: Value, axes: Sequence[int], keep: bool) -> Value:
    """Of a sum that wraps in the type of `x`."""
    count = build.size(maximum(product(shape_of(x)[axis] for axis in axes), 1))
    return build.op("Div", reduction(build, "ReduceSum", x, axes, keep), build.cast(count, x.dtype))


def _integer_product(build: Builder, x: Value, axes: Sequence[int], keep: bool) -> Value:
    """By Mul, which wraps."""
    axes = sorted({wrap_axis(axis, x.rank) for axis in axes})
    for axis in reversed(axes):
        count = x.shape[axis]
        if isinstance(count, int) and 0 < count <= _MOST_UNROLLED:
            x = build.squeeze(
                functools.reduce(functools.partial(build.op, "Mul"), build.split(x, [1] * count, axis)), [axis]
            )
        else:
            x, _ = running_product(build, x, axis)
    return build.unsqueeze(x, axes) if keep else x


def running_product(
    build: Builder, x: Value, axis: int, exclusive: bool = False, reverse: bool = False
) -> tuple[Value, Value]:
    """The product along `axis`, and the products on the way."""

    def step(inside: Builder, states: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        following = [inside.op("Mul", *states, *rows)]
        return following, states if exclusive else following

    axis = wrap_axis(axis, rank_of(x))
    rows = build.move_axis(x, axis, 0)
    (total,), (products,) = scan(build, [build.full(shape_of(rows)[1:], 1, x.dtype)], [rows], step, reverse)
    return total, build.move_axis(products, 0, axis)


def position(build: Builder, op: str, x: Value, axis: int, keep: bool = False) -> Value:
    """ArgMax or ArgMin, which passes over a NaN."""
    if x.dtype.kind == "f":
        entries = Term(build, x)
        x = entries.like(-math.inf if op == "ArgMax" else math.inf).where(entries("IsNaN"), entries).value
    return build.op(op, x, axis=axis, keepdims=int(keep))
