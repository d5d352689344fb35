"""Ops on tensor arrays."""

import numpy as np

from onnxloop.graph.ir import Value
from onnxloop.ops.builder import Builder
from onnxloop_converters.paddle.operators.signature import DType, Positions, dtype_of, op
from onnxloop_converters.toolkit.arrays import TensorArray
from onnxloop_converters.toolkit.tensors import dim_of, strided_slice


@op("create_array", "")
def _create(build: Builder, *, dtype: DType = 5) -> TensorArray:
    return TensorArray.empty(build, dtype_of(dtype, np.float32))


@op("write_to_array/array_write", "Out X I")
def _write(build: Builder, array: TensorArray, x: Value, index: Value) -> TensorArray:
    typed = TensorArray.empty(build, x.dtype, array.length) if array.blank else array  # lists are declared float32
    return typed.write(build, index, x, grow=True)


@op("read_from_array/array_read", "X I")
def _read(build: Builder, array: TensorArray, index: Value) -> Value:
    return array.read(build, index)


@op("lod_array_length/array_length")
def _length(build: Builder, array: TensorArray) -> Value:
    return build.size(array.length, (1,))


@op("/slice_array_dense /slice_array", "x starts# ends#")
def slice_array(build: Builder, array: TensorArray, starts: Positions, ends: Positions | None) -> Value | TensorArray:
    """One element, if there is no end."""
    if ends is None:
        start = dim_of(build, starts[0])
        return array.read(build, build.size(array.length + start if isinstance(start, int) and start < 0 else start))
    return array.on([strided_slice(build, part, [slice(starts[0], ends[0])]) for part in array.parts])


@op("/array_pop", "input", "array_out out")
def _pop(build: Builder, array: TensorArray, *, index: int = -1) -> tuple[TensorArray, Value]:
    position = array.length + index if index < 0 else index
    parts = [
        build.concat([build.slice(part, 0, 0, position), build.slice(part, 0, position + 1, array.length)], 0)
        for part in array.parts
    ]
    return array.on(parts), array.read(build, build.size(position))


@op("tensor_array_to_tensor/array_to_tensor", out="Out OutIndex")
def _join(build: Builder, array: TensorArray, *, axis: int = 0, use_stack: bool = False) -> tuple[Value, Value | None]:
    joined = array.stack(build, axis) if use_stack else array.concat(build, axis)
    has_axis = -len(array.element) <= axis < len(array.element)
    return joined, build.cast(array.sizes(build, axis), np.int32) if has_axis else None
