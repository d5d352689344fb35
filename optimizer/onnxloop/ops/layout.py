"""Operators that rearrange elements by a rule known without their values."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from onnxloop.graph.ir import Node, Value, constant
from onnxloop.graph.scalar import index
from onnxloop.graph.symbolic import (
    LARGEST_SIZE,
    Dim,
    Shape,
    Symbol,
    at_most,
    ceildiv,
    exact_quotient,
    floordiv,
    maximum,
    minimum,
    product,
    symbols,
)
from onnxloop.ops.elementwise import broadcast_shapes
from onnxloop.ops.emitter import Emitter, can_reshape
from onnxloop.ops.table import (
    OnFirstInput,
    Operator,
    PartialShape,
    Reader,
    Tensors,
    UnknownError,
    axis_of,
    gather_vjp,
    known_dims,
    known_ints,
    listed,
    read_as,
    register,
    replaced,
    require_equal,
    succeeds,
    wrap_axis,
)
from onnxloop.ops.terms import Part, SliceGradient, Term


def reshaped_position(at: Shape, shape: Shape, source: Shape) -> Shape:
    """Where the element at `at` of `shape` lies in a tensor of shape `source` with the same row-major order."""
    axes = [(i, size) for i, size in zip(at, shape, strict=True) if size != 1]
    sizes = [size for size in source if size != 1]
    found: list[Dim] = []
    while sizes:  # match the shortest runs of axes that hold equally many elements
        runs = itertools.product(range(1, len(axes) + 1), range(1, len(sizes) + 1))
        matches = ((m, n) for m, n in runs if product(size for _, size in axes[:m]) == product(sizes[:n]))
        m, n = next(matches, (len(axes), len(sizes)))
        flat: Dim = 0
        for i, size in axes[:m]:
            flat = flat * size + i
        above: Dim = 0
        for k in range(n):
            rows = floordiv(flat, product(sizes[k + 1 : n]))
            found.append(rows - above * sizes[k])
            above = rows
        axes, sizes = axes[m:], sizes[n:]
    return tuple(0 if size == 1 else found.pop(0) for size in source)


class Reshaping(Operator):
    """Keeps the elements in order and changes only the shape."""

    moves_data_only = True

    def can_fail(self, node: Node) -> bool:
        before, after = node.inputs[0].shape, node.output.shape
        return before is None or after is None or product(before) != product(after)

    def mixes(self, node: Node, position: int, axis: int) -> bool:
        return node.op != "Unsqueeze" and not (node.op == "Squeeze" and self._names_other_axes(node, axis))

    def _names_other_axes(self, node: Node, axis: int) -> bool:
        axes = node.input(1).ints or node.attrs.get("axes")
        return bool(axes) and axis not in [a % node.inputs[0].rank for a in axes or ()]

    def batches(self, node: Node, batched: Sequence[bool]) -> bool:
        steps = Symbol().dim
        before, after = (steps, *node.inputs[0].shape), (steps, *node.output.shape)
        return not any(batched[1:]) and can_reshape(before, after, node.graph.opset)

    def batch(self, node: Node, build: Emitter, inputs: Sequence[Value], batched: Sequence[bool]) -> Sequence[Value]:
        return [build.reshape(inputs[0], (inputs[0].shape[0], *node.output.shape))]

    def formula(self, node: Node, tensors: Tensors) -> Sequence[Reader]:
        source, shape, read = node.inputs[0].shape, node.output.shape, tensors.read(node.inputs[0])
        require_equal(tensors, product(source), product(shape), f"{node.op} changes the number of elements")
        return [lambda at: read(reshaped_position(at, shape, source))]

    def derivative(self, node: Node, position: int, g: Term) -> Part:
        return g.reshape(node.inputs[0].shape)


@register("Identity")
class Identity(Reshaping):
    def shapes(self, node: Node) -> Sequence[PartialShape]:
        return [node.inputs[0].shape]


@register("Reshape")
class Reshape(Reshaping):
    def shapes(self, node: Node) -> Sequence[PartialShape]:
        source, wanted = node.inputs[0].shape, node.inputs[1].content
        if wanted is None:
            return [[None] * _length(node.inputs[1])]
        shape: list[Dim | None] = []
        for axis, item in enumerate(wanted.flat):
            size = item.data if item is not None and item.op == "index" else None
            if size == 0 and not node.attrs.get("allowzero") and axis < len(source):
                size = source[axis]
            shape.append(size if size is not None and (size == -1 or at_most(0, size)) else None)
        if shape.count(None) == 1 and all(size is None or at_most(1, size) for size in shape):
            shape[shape.index(None)] = -1  # whatever is asked for there, only one size fits
        if -1 in shape:
            others = product(size for size in shape if size is not None and size != -1)
            rest = exact_quotient(product(source), others)
            if rest is None and at_most(1, others):
                rest = floordiv(product(source), others)
            shape[shape.index(-1)] = None if None in shape else rest
        return [shape]

    def can_fail(self, node: Node) -> bool:
        """Beside a size of 0, ONNX Runtime may find no value for a -1."""
        wanted, shape = node.inputs[1].dims, node.output.shape
        if wanted is None or super().can_fail(node):
            return True
        return -1 in wanted and not at_most(1, product(replaced(shape, wanted.index(-1))))


def _length(vector: Value) -> int:
    if not isinstance(length := product(vector.shape), int):
        raise UnknownError("the rank is unknown")
    return length


@register("Flatten")
class Flatten(Reshaping):
    def shapes(self, node: Node) -> Sequence[PartialShape]:
        shape, axis = node.inputs[0].shape, node.attrs.get("axis", 1)
        return [(product(shape[:axis]), product(shape[axis:]))]


@register("Unsqueeze")
class Unsqueeze(Reshaping):
    def shapes(self, node: Node) -> Sequence[PartialShape]:
        shape, axes = list(node.inputs[0].shape), listed(node, "axes", 1) or []
        for axis in sorted(wrap_axis(axis, len(shape) + len(axes)) for axis in axes):
            shape.insert(axis, 1)
        return [shape]


@register("Squeeze")
class Squeeze(Reshaping):
    def shapes(self, node: Node) -> Sequence[PartialShape]:
        shape = node.inputs[0].shape
        if axes := listed(node, "axes", 1):
            gone = {wrap_axis(axis, len(shape)) for axis in axes}
            return [[size for axis, size in enumerate(shape) if axis not in gone]]
        if not all(isinstance(size, int) or at_most(2, size) for size in shape):
            raise UnknownError("the rank is only known at run time")
        return [[size for size in shape if size != 1]]


def permutation(node: Node) -> list[int]:
    return list(node.attrs.get("perm") or reversed(range(node.inputs[0].rank)))


@register("Transpose")
class Transpose(OnFirstInput):
    moves_data_only = True

    def axes(self, node: Node) -> list[int]:
        return []

    def shapes(self, node: Node) -> Sequence[PartialShape]:
        if sorted(permutation(node)) != list(range(node.inputs[0].rank)):
            raise UnknownError("the permutation does not fit")
        return [[node.inputs[0].shape[axis] for axis in permutation(node)]]

    def batch(self, node: Node, build: Emitter, inputs: Sequence[Value], batched: Sequence[bool]) -> Sequence[Value]:
        return [build.transpose(inputs[0], [0, *(axis + 1 for axis in permutation(node))])]

    def formula(self, node: Node, tensors: Tensors) -> Sequence[Reader]:
        order, read = permutation(node), tensors.read(node.inputs[0])
        return [lambda at: read(tuple(at[order.index(axis)] for axis in range(len(order))))]

    def derivative(self, node: Node, position: int, g: Term) -> Part:
        return g.transpose([permutation(node).index(axis) for axis in range(node.output.rank)])


@register("Expand")
class Expand(OnFirstInput):
    moves_data_only = True

    def axes(self, node: Node) -> list[int]:
        known_dims(node.inputs[1])
        return []

    def shapes(self, node: Node) -> Sequence[PartialShape]:
        source, wanted = node.inputs[0].shape, node.inputs[1].dims
        if wanted is None or not all(at_most(0, size) for size in wanted):
            return [[None] * max(len(source), _length(node.inputs[1]))]
        return [broadcast_shapes(source, tuple(wanted))]

    def batch(self, node: Node, build: Emitter, inputs: Sequence[Value], batched: Sequence[bool]) -> Sequence[Value]:
        return build.like(node, [build.align_rank(inputs[0], node.output.rank + 1), inputs[1]])

    def formula(self, node: Node, tensors: Tensors) -> Sequence[Reader]:
        return [read_as(tensors, node.inputs[0], node.output.shape)]

    def derivative(self, node: Node, position: int, g: Term) -> Part:
        return g.summed_to(node.inputs[0].shape)


class Window(NamedTuple):
    start: Dim
    step: int
    size: Dim


def _bound(position: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    if isinstance(position, int) and abs(position) >= min(LARGEST_SIZE, 2**31 - 1):  # exporters' "to the end"
        return high if position > 0 else low
    if not at_most(0, position):
        position = position + size * minimum(maximum(-position, 0), 1)
    return minimum(maximum(position, low), high)


def windows(node: Node) -> dict[int, Window]:
    """What a Slice takes of each axis that it names."""
    shape = node.inputs[0].shape
    if shape is None:
        raise UnknownError("the rank is unknown")
    starts, ends = known_dims(node.inputs[1]), known_dims(node.inputs[2])
    axes = known_ints(node.inputs[3]) if node.input(3) else range(len(starts))
    steps = known_ints(node.inputs[4]) if node.input(4) else [1] * len(starts)
    found = {}
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=False):
        size = shape[axis := wrap_axis(axis, len(shape))]
        if step > 0:
            start, end = _bound(start, size, 0, size), _bound(end, size, 0, size)
        elif step < 0:  # ONNX Runtime reads the largest integers as "to the end" in this direction too
            start = _bound(start, size, 0, size - 1) if not at_most(0, start) else minimum(start, size - 1)
            end = -1 if end in (2**31 - 1, 2**63 - 1) else _bound(end, size, -1, size - 1)
        else:
            raise UnknownError("the step is 0")
        found[axis] = Window(start, step, ceildiv(maximum(end - start if step > 0 else start - end, 0), abs(step)))
    return found


@register("Slice")
class Slice(OnFirstInput):
    moves_data_only = True

    def axes(self, node: Node) -> list[int]:
        if node.input(3):
            return [wrap_axis(axis, node.inputs[0].rank) for axis in known_ints(node.inputs[3])]
        return list(range(_length(node.inputs[1])))

    def can_fail(self, node: Node) -> bool:
        return not succeeds(windows, node)

    def shapes(self, node: Node) -> Sequence[PartialShape]:
        taken = windows(node) if succeeds(windows, node) else {}
        named = self.axes(node)
        sizes = enumerate(node.inputs[0].shape)
        return [[taken[axis].size if axis in taken else None if axis in named else size for axis, size in sizes]]

    def batch(self, node: Node, build: Emitter, inputs: Sequence[Value], batched: Sequence[bool]) -> Sequence[Value]:
        axes = constant([axis + 1 for axis in self.axes(node)], inputs[1].dtype)
        return build.like(node, [*inputs[:3], axes, *inputs[4:]])

    def formula(self, node: Node, tensors: Tensors) -> Sequence[Reader]:
        taken, read = windows(node), tensors.read(node.inputs[0])
        return [
            lambda at: read(tuple(taken[a].start + taken[a].step * i if a in taken else i for a, i in enumerate(at)))
        ]

    def derivative(self, node: Node, position: int, g: Term) -> Part:
        if not succeeds(windows, node):
            return gather_vjp(node, g, *node.inputs[1:])
        shape = node.inputs[0].shape
        cut = {axis: window for axis, window in windows(node).items() if window != (0, 1, shape[axis])}
        for axis, (start, step, size) in cut.items():
            moves = any(symbol.origin[1] is None for symbol in symbols(start))  # scatters are cheap to collect in loops
            if len(cut) == 1 and step == 1 and not moves:
                return SliceGradient(g, axis, start)
            if (step, size) == (-1, shape[axis]):
                g = g.of(g.build.flip(g.value, axis))
            else:
                positions = g.of(g.build.range(start, step, size)).reshape((g.value.shape[axis],))
                g = g.scattered_rows(positions.value, axis, replaced(g.value.shape, axis, shape[axis]))
        return g


@register("Split")
class Split(OnFirstInput):
    moves_data_only = True

    def axes(self, node: Node) -> list[int]:
        return [axis_of(node, 0)]

    def sizes(self, node: Node) -> list[Dim]:
        if node.input(1) or "split" in node.attrs:
            return node.attrs.get("split") or known_dims(node.inputs[1])
        total, count = node.inputs[0].shape[axis_of(node, 0)], len(node.outputs)
        part = ceildiv(total, count) if "num_outputs" in node.attrs else floordiv(total, count)
        return [part] * (count - 1) + [total - part * (count - 1) if "num_outputs" in node.attrs else part]

    def shapes(self, node: Node) -> Sequence[PartialShape]:
        return [replaced(node.inputs[0].shape, axis_of(node, 0), size) for size in self.sizes(node)]

    def formula(self, node: Node, tensors: Tensors) -> Sequence[Reader]:
        axis, sizes, read = axis_of(node, 0), self.sizes(node), tensors.read(node.inputs[0])
        require_equal(tensors, sum(sizes), node.inputs[0].shape[axis], "the parts of a Split do not add up")
        tensors.require((), lambda _: index(functools.reduce(minimum, sizes)) >= 0, "a part of a Split is negative")

        def part(start: Dim) -> Reader:
            return lambda at: read(replaced(at, axis, at[axis] + start))

        return [part(sum(sizes[:position])) for position in range(len(sizes))]

    def derivatives(self, node: Node, position: int, gradients: Sequence[Term | None]) -> list[Part]:
        axis = axis_of(node, 0)
        sizes = [value.shape[axis] for value in node.outputs] if all(node.outputs) else self.sizes(node)
        return [SliceGradient(g, axis, sum(sizes[:number])) for number, g in enumerate(gradients) if g]
