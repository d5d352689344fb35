"""Tensor arrays as buffers: one tensor with a row for each element, and zeros where nothing was written.

A write is a scatter or a concatenation and a read is a Gather, which the passes turn into stacks and slices.
An array is immutable: each change gives a new one. `control` carries arrays through loops and branches.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from onnxloop.graph.ir import Value, constant
from onnxloop.graph.symbolic import Dim, Shape, at_most, maximum
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import UnknownError, wrap_axis
from onnxloop.passes.loops.sequences import concatenated
from onnxloop_converters.toolkit.tensors import as_int64, dim_of, iota, pad, shape_of, with_shape


@dataclass(frozen=True, eq=False)
class TensorArray:
    rows: Value
    length: Dim  # of `rows`, in terms that prove more than its shape does
    blank: bool = False  # nothing was written, so the rows' shape is a mere guess
    # Where elements may differ in size, the rows are padded and `extents` is [length, rank], their true shapes.
    extents: Value | None = None
    ragged: tuple[int, ...] = ()  # the elements' axes that are padded
    settled: bool = False  # whatever is written is known to have the rows' shape

    @classmethod
    def empty(cls, build: Builder, dtype: np.dtype, length: Dim = 0, guess: Shape = ()) -> TensorArray:
        """`guess` is the elements' shape until one is written."""
        return cls(build.full((length, *guess), 0, dtype), length, blank=True)

    @classmethod
    def of(cls, rows: Value) -> TensorArray:
        return cls(rows, shape_of(rows)[0])

    @property
    def element(self) -> Shape:
        return shape_of(self.rows)[1:]

    @property
    def parts(self) -> list[Value]:
        return [self.rows, self.extents] if self.extents else [self.rows]

    def on(self, parts: list[Value]) -> TensorArray:
        """An array of the same kind that is held by other values."""
        return replace(self, rows=parts[0], length=shape_of(parts[0])[0], extents=parts[1] if self.extents else None)

    def read(self, build: Builder, index: Value) -> Value:
        position = build.scalar(as_int64(build, index))
        row = build.op("Gather", self.rows, position)
        if self.extents is None:
            return row
        sizes = build.op("Gather", self.extents, position)
        for axis in self.ragged:  # a Slice would give far longer expressions for the sizes
            kept = build.op("Range", constant(0), build.op("Gather", sizes, constant(axis)), constant(1))
            row = build.op("Gather", row, kept, axis=axis)
        return row

    def write(self, build: Builder, index: Value, value: Value, grow: bool = False) -> TensorArray:
        """With `grow`, a write past the end makes the array longer; otherwise it fails when it runs."""
        position = dim_of(build, index)
        if grow and position == self.length:
            return self.append(build, value)
        if (position, self.length) == (0, 1):  # Keras keeps a layer's last output in a list of one
            array, parts = self._admit(build, build.unsqueeze(value, [0]))
            return array.on(parts)
        array = self.resized(build, maximum(self.length, position + 1)) if grow else self
        at = build.reshape(as_int64(build, index), (1,))
        return array.scatter(build, at, build.unsqueeze(value, [0]))

    def scatter(self, build: Builder, indices: Value, rows: Value, add: bool = False) -> TensorArray:
        array, (values, *extents) = self._admit(build, rows)
        at = build.unsqueeze(as_int64(build, indices), [1])
        parts = [build.op("ScatterND", array.rows, at, values, **({"reduction": "add"} if add else {}))]
        parts += [build.op("ScatterND", array.parts[1], at, new) for new in extents]
        return replace(array.on(parts), length=self.length)

    def append(self, build: Builder, value: Value) -> TensorArray:
        array, added = self._admit(build, build.unsqueeze(value, [0]))
        parts = [build.concat(pair, 0) for pair in zip(array.parts, added, strict=True)]
        return replace(array.on(parts), length=self.length + 1)

    def resized(self, build: Builder, length: Dim) -> TensorArray:
        if length == self.length:
            return self
        parts = self.parts
        if not at_most(length, self.length):
            more = maximum(length - self.length, 0)
            parts = [pad(build, part, [(0, more), *[(0, 0)] * (part.rank - 1)]) for part in parts]
        if not at_most(self.length, length):
            parts = [build.slice(part, 0, 0, length) for part in parts]
        return replace(self.on(parts), length=length)

    def sizes(self, build: Builder, axis: int = 0) -> Value:
        """Each element's size along its `axis`."""
        return build.op("Gather", self._extents(build), constant(axis), axis=1)

    def stack(self, build: Builder, axis: int = 0) -> Value:
        return build.move_axis(self.rows, 0, axis)

    def concat(self, build: Builder, axis: int = 0) -> Value:
        axis = wrap_axis(axis, len(self.element))
        joined = concatenated(self.rows, axis, build)
        if axis not in self.ragged:
            return joined
        real = build.op("Less", iota(build, self.element[axis]), build.unsqueeze(self.sizes(build, axis), [1]))
        return build.op("Compress", joined, build.op("Reshape", real, constant([-1])), axis=axis)

    def shaped(self, build: Builder, element: Shape) -> TensorArray:
        """A blank array, made ready for elements of this shape."""
        return TensorArray(build.full((self.length, *element), 0, self.rows.dtype), self.length)

    def padded(self, build: Builder, ragged: tuple[int, ...]) -> TensorArray:
        """The same array, ready for elements that differ along these axes too."""
        axes = tuple(sorted({*self.ragged, *ragged}))
        return replace(self, extents=self._extents(build), ragged=axes, settled=False) if axes else self

    def _extents(self, build: Builder) -> Value:
        return self.extents or build.expand(build.vector(self.element), (self.rows.shape[0], len(self.element)))

    def _admit(self, build: Builder, rows: Value) -> tuple[TensorArray, list[Value]]:
        """The array and the parts of new rows, brought to one shape."""
        element = shape_of(rows)[1:]
        array = self.shaped(build, element) if self.blank else self
        if len(element) != len(array.element):
            raise UnknownError("the elements of a tensor array differ in rank")
        if array.settled:
            return array, [with_shape(build, rows, (rows.shape[0], *array.element))]
        array = array.padded(build, differing_axes(element, array.element))
        if not array.ragged:
            return array, [rows]
        room = tuple(map(maximum, element, array.element))
        added = TensorArray.of(rows).padded(build, array.ragged)
        return replace(array, rows=_widened(build, array.rows, room)), [_widened(build, rows, room), *added.parts[1:]]


def differing_axes(a: Shape, b: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, (x, y) in enumerate(zip(a, b, strict=True)) if x != y)


def _widened(build: Builder, rows: Value, room: Shape) -> Value:
    return pad(
        build, rows, [(0, 0), *((0, maximum(full - n, 0)) for full, n in zip(room, rows.shape[1:], strict=True))]
    )
