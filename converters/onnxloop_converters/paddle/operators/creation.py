"""Ops that make a tensor from a shape, a value or nothing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloop.graph.ir import CONTENT_LIMIT, Constant, Value, constant
from onnxloop.graph.symbolic import Shape, maximum
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import UnknownError, replaced
from onnxloop_converters.paddle.operators.layout import dims
from onnxloop_converters.paddle.operators.signature import DType, Positions, converted, dtype_of, number, op
from onnxloop_converters.toolkit.formulas import Term
from onnxloop_converters.toolkit.tensors import dim_of, iota, shape_of

TYPED_VALUES = "bool_values fp16_values fp32_values fp64_values int32_values int64_values"  # before there was `values`
_SHAPE = "ShapeTensor|ShapeTensorList|shape#"


def listed_constant(values: Sequence[Any], shape: Sequence[int], dtype: np.dtype) -> Constant:
    with np.errstate(all="ignore"):
        return Constant(np.array(values, np.float64 if dtype.kind == "f" else None).astype(dtype).reshape(shape))


def _filled(build: Builder, shape: Shape, value: Value, dtype: np.dtype) -> Value:
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise UnknownError("its shape has a negative size")
    fill = number(build, value, dtype)
    sizes = [size for size in shape if isinstance(size, int)]
    if fill.array is not None and len(sizes) == len(shape) and math.prod(sizes) <= CONTENT_LIMIT:
        return Constant(np.full(sizes, fill.array))
    return build.expand(fill, shape)


def _exact(value: Value, text: str) -> Value:
    """The old format's `value` is a float32, and its `str_value` has all the digits."""
    if not text or value.array is None:
        return value
    return constant(int(text)) if text.lstrip("-").isdigit() else constant(float(text), np.float64)


@op("fill_constant/full", f"{_SHAPE} ValueTensor|value")
def _full(build: Builder, shape: Positions, value: Value, *, dtype: DType = 5, str_value: str = "") -> Value:
    return _filled(build, dims(build, shape or []), _exact(value, str_value), dtype_of(dtype))


@op("/full_with_tensor", "value shape#")
def _full_with_tensor(build: Builder, value: Value, shape: Positions, *, dtype: DType) -> Value:
    return _full(build, shape, value, dtype=dtype)


@op("empty", _SHAPE)
def _empty(build: Builder, shape: Positions, *, dtype: DType = 5) -> Value:
    return _full(build, shape, constant(0), dtype=dtype)


@op("fill_any_like/full_like fill_zeros_like/", "X value")
def _full_like(build: Builder, x: Value, value: Value | None, *, dtype: DType = -1) -> Value:
    return _filled(build, shape_of(x), value or constant(0), dtype_of(dtype, x.dtype))


@op("fill_constant_batch_size_like/full_batch_size_like", "Input value")
def _full_batch(
    build: Builder,
    x: Value,
    value: Value,
    *,
    shape: Sequence[int],
    dtype: DType = 5,
    str_value: str = "",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Value:
    sizes = replaced(shape, output_dim_idx, shape_of(x)[input_dim_idx])
    return _filled(build, sizes, _exact(value, str_value), dtype_of(dtype))


@op("assign_value", "", values=TYPED_VALUES)
def _listed(build: Builder, *, dtype: DType, shape: Sequence[int] = (), values: Sequence[Any] = ()) -> Value:
    return listed_constant(values, shape, dtype_of(dtype))


@op("/full_int_array", "")
def _integers(build: Builder, *, dtype: DType, value: Sequence[int] = ()) -> Value:
    return listed_constant(value, [len(value)], dtype_of(dtype))


@op("range/arange", "Start End Step")
def _range(build: Builder, start: Value, end: Value, step: Value, *, dtype: DType = -1) -> Value:
    positions = build.op("Range", *(number(build, x, start.dtype) for x in (start, end, step)))
    return build.cast(positions, dtype_of(dtype, start.dtype))


@op("linspace", "Start Stop Num#")
def _linspace(build: Builder, start: Value, stop: Value, counts: Positions, *, dtype: DType = -1) -> Value:
    count, kind = dim_of(build, counts[0]), dtype_of(dtype, start.dtype)
    ends = (converted(build, x, kind) for x in (start, stop))
    first, last, gaps = (Term(build, number(build, x, np.float64)) for x in (*ends, build.size(maximum(count - 1, 1))))
    steps = Term(build, build.cast(iota(build, count), np.float64))
    return build.cast((first + steps * (last - first) / gaps).value, kind)


@op("eye", "num_rows# num_columns#")
def _eye(build: Builder, rows: Positions, columns: Positions, *, dtype: DType = 5) -> Value:
    height, width = dims(build, rows + (rows if columns in ([-1], None) else columns))
    return build.cast(build.op("Equal", iota(build, height, 1), iota(build, width)), dtype_of(dtype))


def noise(build: Builder, kind: str, shape: Shape, dtype: np.dtype) -> Term:
    """Of mean 0 and variance 1, or between 0 and 1."""
    template = build.full(shape, 0, np.dtype(np.float32))
    return Term(build, build.cast(build.op(f"Random{kind}Like", template), dtype))


@op("uniform_random/uniform", f"{_SHAPE} min max")
def _uniform(build: Builder, shape: Positions, low: Value, high: Value, *, dtype: DType = 5) -> Value:
    first, last = (Term(build, number(build, x, dtype_of(dtype))) for x in (low, high))
    return (first + noise(build, "Uniform", dims(build, shape), dtype_of(dtype)) * (last - first)).value


@op("gaussian_random/gaussian", _SHAPE)
def _gaussian(build: Builder, shape: Positions, *, mean: float = 0, std: float = 1, dtype: DType = 5) -> Value:
    return (noise(build, "Normal", dims(build, shape), dtype_of(dtype)) * std + mean).value
