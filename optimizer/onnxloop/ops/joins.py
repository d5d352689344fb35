"""Operators that put tensors side by side, or inside a margin."""

import itertools
from collections.abc import Sequence

from onnxloop.graph.ir import ABSENT, Node, Value, constant
from onnxloop.graph.scalar import constant as number
from onnxloop.graph.symbolic import (
    at_most,
    broadcast,
    maximum,
    minimum,
    modulo,
    symbols,
)
from onnxloop.ops.emitter import Emitter
from onnxloop.ops.table import (
    OnFirstInput,
    PartialShape,
    Reader,
    Tensors,
    UnknownError,
    axis_of,
    gather_vjp,
    known_dims,
    known_ints,
    register,
    replaced,
    require_equal,
    wrap_axis,
)
from onnxloop.ops.terms import Part, Term


@register("Tile")
class Tile(OnFirstInput):
    moves_data_only = True

    def axes(self, node: Node) -> list[int]:
        return [axis for axis, count in enumerate(known_dims(node.inputs[1])) if count != 1]

    def shapes(self, node: Node) -> Sequence[PartialShape]:
        pairs = zip(node.inputs[0].shape, known_dims(node.inputs[1]), strict=False)
        return [[size * count if at_most(0, count) else None for size, count in pairs]]

    def batch(self, node: Node, build: Emitter, inputs: Sequence[Value], batched: Sequence[bool]) -> Sequence[Value]:
        return build.like(node, [inputs[0], build.concat([constant([1]), inputs[1]], 0)])

    def formula(self, node: Node, tensors: Tensors) -> Sequence[Reader]:
        source, read = node.inputs[0].shape, tensors.read(node.inputs[0])
        return [lambda at: read(tuple(modulo(i, size) for i, size in zip(at, source, strict=True)))]

    def derivative(self, node: Node, position: int, g: Term) -> Part:
        pairs = zip(known_dims(node.inputs[1]), node.inputs[0].shape, strict=True)
        return g.reshape(tuple(itertools.chain(*pairs))).sum(range(0, 2 * node.output.rank, 2), keepdims=0)


@register("Concat")
class Concat(OnFirstInput):
    moves_data_only = True

    def axes(self, node: Node) -> list[int]:
        return [axis_of(node, 0)]

    def mixes(self, node: Node, position: int, axis: int) -> bool:
        return axis == axis_of(node, 0)

    def shapes(self, node: Node) -> Sequence[PartialShape]:
        axis, shapes = axis_of(node, 0), [value.shape for value in node.inputs]
        if any(len(shape) != len(shapes[0]) for shape in shapes):
            raise UnknownError("the ranks differ")
        columns = list(zip(*shapes, strict=True))
        agreed = [1 if 1 in column else broadcast(*column) for column in columns]
        return [replaced(agreed, axis, sum(columns[axis]))]

    def batches(self, node: Node, batched: Sequence[bool]) -> bool:
        return True

    def batch(self, node: Node, build: Emitter, inputs: Sequence[Value], batched: Sequence[bool]) -> Sequence[Value]:
        return super().batch(node, build, build.all_batched(inputs, batched), batched)

    def require_alike(self, node: Node, tensors: Tensors) -> None:
        axis, shape = axis_of(node, 0), node.output.shape
        for value in node.inputs:
            counts = minimum(value.shape[axis], 1)  # an input with nothing to add may have any shape
            for size, agreed in zip(replaced(value.shape, axis), replaced(shape, axis), strict=True):
                require_equal(tensors, size * counts, agreed * counts, "the inputs of a Concat differ in shape")

    def formula(self, node: Node, tensors: Tensors) -> Sequence[Reader]:
        self.require_alike(node, tensors)
        axis, shape = axis_of(node, 0), node.output.shape
        return [tensors.join(node.output.dtype, shape, axis, [(v.shape[axis], tensors.read(v)) for v in node.inputs])]

    def derivative(self, node: Node, position: int, g: Term) -> Part:
        axis = axis_of(node, 0)
        start = sum(value.shape[axis] for value in node.inputs[:position])
        return g.of(g.build.slice(g.value, axis, start, start + node.inputs[position].shape[axis]))


@register("Pad")
class Pad(OnFirstInput):
    moves_data_only = True

    def margins(self, node: Node) -> dict[int, tuple[int, int]]:
        pads, rank = known_ints(node.inputs[1]), node.inputs[0].rank
        axes = [wrap_axis(axis, rank) for axis in known_ints(node.inputs[3])] if node.input(3) else range(rank)
        return {
            axis: pair
            for axis, pair in zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=False)
            if any(pair)
        }

    def axes(self, node: Node) -> list[int]:
        return list(self.margins(node))

    def can_fail(self, node: Node) -> bool:
        return True

    def fails_without_rows(self, node: Node, batched: Sequence[bool]) -> bool:
        return bool(symbols(*(node.inputs[0].shape[axis] for axis in self.axes(node))))

    def batches(self, node: Node, batched: Sequence[bool]) -> bool:
        return super().batches(node, batched) and node.attrs.get("mode") != "wrap"  # which fails on no rows

    def shapes(self, node: Node) -> Sequence[PartialShape]:
        margins = self.margins(node)
        return [[maximum(size + sum(margins.get(axis, ())), 0) for axis, size in enumerate(node.inputs[0].shape)]]

    def batch(self, node: Node, build: Emitter, inputs: Sequence[Value], batched: Sequence[bool]) -> Sequence[Value]:
        pairs = [self.margins(node).get(axis, (0, 0)) for axis in range(-1, node.inputs[0].rank)]
        return build.like(node, [inputs[0], constant([pair[side] for side in (0, 1) for pair in pairs]), *inputs[2:3]])

    def formula(self, node: Node, tensors: Tensors) -> Sequence[Reader]:
        source, margins = node.inputs[0], self.margins(node)
        if node.attrs.get("mode", "constant") != "constant" or any(min(pair) < 0 for pair in margins.values()):
            raise UnknownError("kernels only pad outwards, with a constant")
        filler = node.input(2)
        fill = tensors.read(filler)((0,) * filler.rank) if filler else number(0, source.dtype)
        return [padded(tensors, source, margins, lambda _: fill)]

    def derivative(self, node: Node, position: int, g: Term) -> Part:
        if node.attrs.get("mode", "constant") != "constant":
            return gather_vjp(node, g, node.inputs[1], ABSENT, *node.inputs[3:])
        inner = g.op("Pad", -g.of(node.inputs[1]), ABSENT, *node.inputs[3:])
        every_axis = range(node.output.rank)
        return g.sum(every_axis) - inner.sum(every_axis) if position else inner


def padded(tensors: Tensors, source: Value, margins: dict[int, tuple[int, int]], fill: Reader) -> Reader:
    read, shape = tensors.read(source), source.shape
    for axis, (before, after) in margins.items():
        parts = [(before, fill), (shape[axis], read), (after, fill)]
        shape = replaced(shape, axis, before + shape[axis] + after)
        read = tensors.join(source.dtype, shape, axis, parts)
    return read
