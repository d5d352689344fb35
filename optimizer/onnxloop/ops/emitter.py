"""Appends nodes to a graph, in the form that its opset wants: what batching rules and derivatives build on."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from onnxloop.graph.ir import ABSENT, Constant, Graph, Node, Value, constant
from onnxloop.graph.scalar import INT64, fits
from onnxloop.graph.symbolic import Atom, Call, Dim, Shape, Symbol, at_most, maximum, symbols, terms_of, within

BROADCAST_SIZE = "BroadcastSize"


def reshape_request(source: Shape, shape: Shape) -> list[int] | None:
    """Constants that make Reshape give `shape` whatever the sizes are, 0 included."""
    request = [
        size if isinstance(size, int) and size else 0 if source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(shape)
    ]
    return request if -1 not in request or (request.count(-1) == 1 and 0 not in request) else None


def differ_by_ones(a: Shape, b: Shape) -> bool:
    return [size for size in a if size != 1] == [size for size in b if size != 1]


def can_reshape(source: Shape, shape: Shape, opset: int) -> bool:
    return opset >= 14 or differ_by_ones(source, shape) or reshape_request(source, shape) is not None


class Emitter(ABC):
    """Knows no operator's rules, since those are written on top of it. `Builder` adds inference."""

    def __init__(self, graph: Graph):
        self.graph = graph
        self.opset: int = graph.opset

    @abstractmethod
    def add(self, node: Node) -> Node:
        """Append `node`, which may come from elsewhere, and infer its outputs."""

    def node(self, op: str, inputs: Iterable[Value], outputs: int = 1, **attrs: Any) -> list[Value]:
        return self.add(Node(op, inputs, [Value(op.lower()) for _ in range(outputs)], attrs)).outputs

    def op(self, op: str, *inputs: Value, **attrs: Any) -> Value:
        return self.node(op, inputs, **attrs)[0]

    def like(self, node: Node, inputs: Iterable[Value], **attrs: Any) -> list[Value]:
        """A copy of a node without bodies, on other inputs."""
        outputs = [Value(value.name) if value else ABSENT for value in node.outputs]
        return self.add(Node(node.op, inputs, outputs, node.attrs | attrs, node.name, node.domain)).outputs

    def branch(self, condition: Value, if_true: Graph, if_false: Graph) -> list[Value]:
        return self.node("If", [condition], len(if_true.outputs), then_branch=if_true, else_branch=if_false)

    def cast(self, x: Value, dtype: Any) -> Value:
        if x.dtype is not None and x.dtype == dtype:
            return x
        return self.op("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _with_axes(self, op: str, x: Value, axes: Sequence[int], since: int, **attrs: Any) -> Value:
        if self.opset >= since:
            return self.op(op, x, constant(axes), **attrs)
        return self.op(op, x, axes=list(axes), **attrs)

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        return self._with_axes("Unsqueeze", x, axes, 13) if axes else x

    def squeeze(self, x: Value, axes: Sequence[int]) -> Value:
        return self._with_axes("Squeeze", x, axes, 13) if axes else x

    def reduce(self, op: str, x: Value, axes: Sequence[int], keepdims: int = 0) -> Value:
        return self._with_axes(op, x, axes, 13 if op == "ReduceSum" else 18, keepdims=keepdims)

    def align_rank(self, x: Value, rank: int) -> Value:
        """`x` with axes of size 1 after its first, up to `rank`."""
        return self.unsqueeze(x, range(1, rank - x.rank + 1))

    def all_batched(self, values: Sequence[Value], batched: Sequence[bool]) -> list[Value]:
        """`values`, with those that lack the leading axis repeated along it."""
        steps = values[list(batched).index(True)].shape[0]
        return [x if has else self.repeat(x, steps) for x, has in zip(values, batched, strict=True)]

    def repeat(self, x: Value, count: Dim) -> Value:
        return self.expand(x, (count, *[1] * x.rank))

    def expand(self, x: Value, shape: Shape) -> Value:
        return self.op("Expand", x, self.vector(shape))

    def full(self, shape: Shape, fill: Any, dtype: np.dtype) -> Value:
        return self.expand(constant(fill, dtype), shape)

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = list(order)
        return x if order == sorted(order) else self.op("Transpose", x, perm=order)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        if source == destination:
            return x
        order = [axis for axis in range(x.rank) if axis != source % x.rank]
        order.insert(destination % x.rank, source % x.rank)
        return self.transpose(x, order)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def split(self, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
        if self.opset >= 13:
            return self.node("Split", [x, constant(sizes)], len(sizes), axis=axis)
        return self.node("Split", [x], len(sizes), axis=axis, split=list(sizes))

    def slice(self, x: Value, axis: int, start: Dim, end: Dim, step: int = 1) -> Value:
        return self.op("Slice", x, self.vector([start]), self.vector([end]), constant([axis]), constant([step]))

    def flip(self, x: Value, axis: int = 0) -> Value:
        return self.slice(x, axis, -1, -(2**63), -1)

    def reshape(self, x: Value, shape: Shape) -> Value:
        """Needs `can_reshape`: before opset 14, Reshape misreads a size that turns out to be 0."""
        if x.shape == shape:
            return x
        if x.shape is not None and (request := reshape_request(x.shape, shape)) is not None:
            return self.op("Reshape", x, constant(request))
        if x.shape is not None and differ_by_ones(x.shape, shape):
            ones = [[axis for axis, size in enumerate(sizes) if size == 1] for sizes in (x.shape, shape)]
            return self.unsqueeze(self.squeeze(x, ones[0]), ones[1])
        return self.op("Reshape", x, self.vector(shape), **({"allowzero": 1} if self.opset >= 14 else {}))

    def scalar(self, x: Value) -> Value:
        """The only element of `x`."""
        return x if x.shape == () else self.op("Reshape", x, constant([]))

    def rows(self, x: Value, axis: int, start: Dim, step: int, count: Dim) -> Value:
        """What Gather takes at `start`, `start + step`, ...: exactly `count` rows along axis 0, or an error."""
        size = x.shape[axis]
        position = start + step * Symbol(limit=count).dim
        if within(position + size, size):
            start, position = start + size, position + size
        if (start, step, count) == (0, 1, size):
            return self.move_axis(x, axis, 0)
        if (start, step, count) == (size - 1, -1, size):
            return self.move_axis(self.flip(x, axis), axis, 0)
        if within(position, size) and step > 0 and at_most(0, start):
            taken = self.slice(x, axis, start, start + step * count, step)
            if taken.shape[axis] == count:
                return self.move_axis(taken, axis, 0)
        return self.move_axis(self.op("Gather", x, self.range(start, step, count), axis=axis), axis, 0)

    def range(self, start: Dim, step: int, count: Dim) -> Value:
        if start != 0 and not fits(start + step * maximum(count, 0), INT64):  # so that its length stays known
            return self.op("Add", self.range(0, step, count), self.size(start))
        return self.op("Range", self.size(start), self.size(start + step * maximum(count, 0)), constant(step))

    def sees(self, *dims: Dim) -> bool:
        """Whether `size` can compute these here."""
        scopes = self.graph.scopes()
        origins = [symbol.origin for symbol in symbols(*dims)]
        return all(origin and origin[0].graph in scopes and origin[0].exists for origin in origins)

    def vector(self, dims: Sequence[Dim]) -> Value:
        if not symbols(*dims):
            return constant(dims)
        return self.concat([self.size(dim, (1,)) for dim in dims], 0)

    def size(self, dim: Dim, shape: tuple[int, ...] = ()) -> Value:
        """An int64 tensor of `shape`, () or (1,), that holds `dim`."""
        terms = []
        for atoms, coefficient in terms_of(dim).items():
            factors = [self._atom(atom, shape) for atom in atoms]
            if coefficient != 1 or not factors:
                factors.append(Constant(np.full(shape, coefficient, INT64)))
            terms.append(functools.reduce(functools.partial(self.op, "Mul"), factors))
        return functools.reduce(functools.partial(self.op, "Add"), terms)

    def _atom(self, atom: Atom, shape: tuple[int, ...]) -> Value:
        if isinstance(atom, Symbol):
            value, axis = atom.origin
            if axis is None:
                return self.reshape(self.cast(value, INT64), shape)
            return self.op("Gather", self.op("Shape", value), Constant(np.full(shape, axis, INT64)))
        assert isinstance(atom, Call)
        if atom.function == "broadcast":
            sizes = (self.size(argument, shape) for argument in atom.arguments)
            return functools.reduce(functools.partial(self.op, BROADCAST_SIZE), sizes)
        a, b = (self.size(argument, shape) for argument in atom.arguments)
        if atom.function == "floordiv":  # Div rounds towards zero
            return self.op("Div", a if at_most(0, atom.arguments[0]) else self.op("Sub", a, self.op("Mod", a, b)), b)
        if self.opset < 12:  # Min and Max take no integers yet
            return self.op("Where", self.op("Less" if atom.function == "min" else "Greater", a, b), a, b)
        return self.op(atom.function.title(), a, b)
