"""What derivatives are written in: tensors whose arithmetic appends nodes, and the parts of a gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxloop.graph.ir import Value, constant
from onnxloop.graph.scalar import FLOAT16, FLOAT32, INT64
from onnxloop.graph.symbolic import Dim, Shape, at_most, maximum, product
from onnxloop.ops.emitter import Emitter


@dataclass(frozen=True)
class Term:
    value: Value
    build: Emitter

    def of(self, other: Operand) -> Term:
        """Another tensor to compute with; a number takes this one's dtype."""
        if isinstance(other, Term):
            return other
        return Term(other if isinstance(other, Value) else constant(other, self.value.dtype), self.build)

    def op(self, op: str, *others: Operand, **attrs: Any) -> Term:
        return self.of(self.build.op(op, self.value, *(self.of(other).value for other in others), **attrs))

    def __add__(self, other: Operand) -> Term:
        return self.op("Add", other)

    def __sub__(self, other: Operand) -> Term:
        return self.op("Sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.of(other) - self

    def __mul__(self, other: Operand) -> Term:
        return self if other == 1 else self.op("Mul", other)

    def __truediv__(self, other: Operand) -> Term:
        return self.op("Div", other)

    def __neg__(self) -> Term:
        return self.op("Neg")

    def __lt__(self, other: Operand) -> Term:
        return self.op("Less", other)

    def __gt__(self, other: Operand) -> Term:
        return self.op("Greater", other)

    def where(self, condition: Term, otherwise: Operand = 0) -> Term:
        return condition.op("Where", self, self.of(otherwise))

    def unless(self, condition: Term) -> Term:
        return self.of(0).where(condition, self)

    def cast(self, dtype: Any) -> Term:
        return self.of(self.build.cast(self.value, dtype))

    def count(self, size: Dim) -> Term:
        """`size` as a number of this dtype."""
        return self.of(self.build.size(size)).cast(self.value.dtype)

    def sum(self, axes: Sequence[int], keepdims: int = 1) -> Term:
        return self.of(self.build.reduce("ReduceSum", self.value, axes, keepdims)) if axes else self

    def unsqueeze(self, axes: Sequence[int]) -> Term:
        return self.of(self.build.unsqueeze(self.value, axes))

    def transpose(self, order: Sequence[int]) -> Term:
        return self.of(self.build.transpose(self.value, order))

    def reshape(self, shape: Shape) -> Term:
        """With exactly these symbolic sizes, even where inference knew the same sizes by other names."""
        if self.value.shape == shape:
            return self
        if self.value.shape is not None and product(self.value.shape) == product(shape):
            plain = self.build.reshape(self.value, shape)
            if plain.shape == shape:
                return self.of(plain)
        return self.op("Reshape", self.build.vector(_sizes(shape)), allowzero=1)

    def expand(self, shape: Shape) -> Term:
        return self if self.value.shape == shape else self.of(self.build.expand(self.value, _sizes(shape)))

    def zeros(self, shape: Shape) -> Term:
        return self.of(0).expand(shape)

    def summed_to(self, shape: Shape) -> Term:
        """The derivative of broadcasting from `shape`."""
        full = self.value.shape
        extra = len(full) - len(shape)
        expanded = [axis for axis, size in enumerate(shape, extra) if size == 1 and full[axis] != 1]
        result = self.sum([*range(extra), *expanded], keepdims=0).unsqueeze([axis - extra for axis in expanded])
        for axis, size in enumerate(shape):
            sizes = result.value.shape
            if size != sizes[axis] and not at_most(2, size):  # at run time it is either 1 or the full size
                copies = maximum(sizes[axis] - size + 1, 0)
                result = result.reshape((*sizes[:axis], copies, size, *sizes[axis + 1 :])).sum([axis], keepdims=0)
        return result

    def scattered(self, positions: Value, axis: int, shape: Shape) -> Term:
        """Zeros of `shape` to which each element is added, at its position along `axis`.

        ONNX Runtime runs ScatterND on several threads, which lose updates to a repeated position.
        """
        if self.value.dtype == FLOAT16:  # which it cannot add
            return self.cast(FLOAT32).scattered(positions, axis, shape).cast(FLOAT16)
        positions = self.of(positions).expand(self.value.shape).value
        return self.zeros(shape).op("ScatterElements", positions, self, axis=axis, reduction="add")

    def scattered_rows(self, positions: Value, axis: int, shape: Shape) -> Term:
        """The same, with one position for each row along `axis`."""
        return self.scattered(self.build.align_rank(self.build.cast(positions, INT64), len(shape) - axis), axis, shape)


class SliceGradient(NamedTuple):
    """A part of a gradient that is zero outside a window of one axis. Neighbours are joined, not padded and added."""

    window: Term
    axis: int
    start: Dim

    @property
    def end(self) -> Dim:
        return self.start + self.window.value.shape[self.axis]


Operand = Term | Value | float
Part = Term | SliceGradient


def _sizes(shape: Shape) -> Shape:
    return tuple(maximum(size, 0) for size in shape)
