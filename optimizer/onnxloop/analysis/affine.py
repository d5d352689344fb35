"""Reads values of a loop's body as products with constant weights, however the exporter arranged them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from onnxloop.graph.ir import ABSENT, Constant, Node, Value, is_plain
from onnxloop.graph.loop import Loop
from onnxloop.ops.layout import Split, permutation, windows
from onnxloop.ops.sources import fill_value
from onnxloop.ops.table import axis_of, succeeds

_MOST_DEPTH = 24


def is_float(value: Value) -> bool:
    return value.shape is not None and is_plain(value.dtype) and value.dtype.kind == "f"


def uniform(value: Value) -> float | None:
    """The number that fills the tensor, if one does."""
    if node := value.made_by("Expand"):
        return uniform(node.inputs[0])
    if node := value.made_by("ConstantOfShape"):
        return uniform(Constant(fill_value(node)))
    array = value.array
    if array is None or not array.size or not is_plain(array.dtype) or (array != array.flat[0]).any():
        return None
    return float(array.flat[0])


def row_vector(value: Value, width: int) -> np.ndarray | None:
    """A constant that varies along the last axis at most, as `width` numbers."""
    array = value.array
    if array is None or array.size not in (1, width) or array.shape[-1:] not in ((), (array.size,)):
        return None
    return np.broadcast_to(array.reshape(-1), width)


class Linear(NamedTuple):
    """`x @ weights + addend`; the addend may be absent."""

    x: Value
    weights: np.ndarray
    addend: Value


def linear(node: Node | None) -> Linear | None:
    """A MatMul or Gemm whose second factor is a constant matrix."""
    if node is None or node.domain or node.op not in ("MatMul", "Gemm") or not is_float(node.output):
        return None
    x, weights, attrs = node.inputs[0], node.inputs[1].array, node.attrs
    addend = node.input(2) if attrs.get("beta", 1) else ABSENT
    if weights is None or weights.ndim != 2 or not weights.size or attrs.get("transA") or attrs.get("alpha", 1) != 1:
        return None
    if x.shape is None or (addend and attrs.get("beta", 1) != 1):
        return None
    return Linear(x, weights.T if attrs.get("transB") else weights, addend)


def piece(value: Value) -> tuple[Value, int, int] | None:
    """The tensor, the axis and the start, if `value` is a fixed range along one axis of that tensor."""
    node = value.made_by("Split", "Slice")
    if node is None or value.shape is None or (whole := node.inputs[0]).shape is None:
        return None
    start: Any = None
    if node.op == "Split" and succeeds(Split().sizes, node):
        axis, start = axis_of(node, 0), sum(Split().sizes(node)[: node.outputs.index(value)])
    elif node.op == "Slice" and succeeds(windows, node):
        cuts = [(axis, window) for axis, window in windows(node).items() if window != (0, 1, whole.shape[axis])]
        if len(cuts) == 1 and cuts[0][1].step == 1:
            axis, start = cuts[0][0], cuts[0][1].start
    return (whole, axis, start) if isinstance(start, int) and isinstance(value.shape[axis], int) else None


def columns(value: Value) -> tuple[Value, slice] | None:
    """The tensor and the range, if `value` is a piece of its last axis."""
    found = piece(value)
    return (found[0], slice(found[2], found[2] + value.shape[-1])) if found and found[1] == value.rank - 1 else None


def concatenated_parts(given: Linear) -> list[tuple[Value, np.ndarray]]:
    """Each part of the product's operand with its rows of the weights."""
    node = given.x.made_by("Concat")
    if node and axis_of(node, 0) == given.x.rank - 1:
        widths = [part.shape[-1] for part in node.inputs]
        if all(isinstance(width, int) and width for width in widths) and sum(widths) == len(given.weights):
            return list(zip(node.inputs, np.split(given.weights, np.cumsum(widths)[:-1]), strict=True))
    return [(given.x, given.weights)]


Path = tuple[Node, ...]


class Operand(NamedTuple):
    """A value of the body; or, with a `path`, a tensor outside that those nodes turn into one row per step."""

    value: Value
    path: Path | None = None


@dataclass(frozen=True)
class Form:
    """`bias`, plus each operand times its matrix, plus each of `scaled` times its vector."""

    bias: np.ndarray
    products: dict[Operand, np.ndarray] = field(default_factory=dict)
    scaled: dict[Operand, np.ndarray] = field(default_factory=dict)

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> Form:
        products, scaled = ({key: change(a) for key, a in terms.items()} for terms in (self.products, self.scaled))
        return Form(change(self.bias), products, scaled)

    def __mul__(self, factor: np.ndarray | float) -> Form:
        return self.map(lambda array: array * factor)

    def __add__(self, other: Form) -> Form:
        return Form(self.bias + other.bias, _added(self.products, other.products), _added(self.scaled, other.scaled))

    def shifted(self, offset: float) -> Form:
        return Form(self.bias + offset, self.products, self.scaled)


def _added(a: dict[Operand, np.ndarray], b: dict[Operand, np.ndarray]) -> dict[Operand, np.ndarray]:
    return a | {key: a[key] + array if key in a else array for key, array in b.items()}


class Forms:
    """The forms of a body's values. Sliced inputs are followed out of the loop; `opaque` is not taken apart."""

    def __init__(self, loop: Loop, opaque: Value = ABSENT):
        self.body, self.opaque = loop.body, opaque
        self.sources = {part.element: part.source for part in loop.slices}
        self.known: dict[Operand, Form] = {}

    def of(self, value: Value, path: Path | None = None, depth: int = 0) -> Form:
        """Needs a last axis of fixed size."""
        operand, width = self._operand(value, path), value.shape[-1]
        if operand not in self.known:
            followed = operand.path is not None or (value.graph is self.body and value is not self.opaque)
            form = self._take_apart(*operand, depth + 1) if followed and depth < _MOST_DEPTH else None
            self.known[operand] = form or Form(np.zeros(width), scaled={operand: np.ones(width)})
        return self.known[operand]

    def _operand(self, value: Value, path: Path | None) -> Operand:
        return Operand(self.sources[value], ()) if path is None and value in self.sources else Operand(value, path)

    def _take_apart(self, value: Value, path: Path | None, depth: int) -> Form | None:
        node, width = value.producer, value.shape[-1]
        if node is None or node.domain:
            return None

        def term(x: Value) -> Form | None:
            if (vector := row_vector(x, width)) is not None:
                return Form(vector.astype(np.float64))
            return self.of(x, path, depth) if x.shape == value.shape else None

        if product := linear(node):
            parts = concatenated_parts(product) if path is None else [(product.x, product.weights)]
            start = term(product.addend) if product.addend else Form(np.zeros(width))
            return start and sum((Form(np.zeros(width), {self._operand(x, path): w}) for x, w in parts), start)
        if (cut := columns(value)) and isinstance(cut[0].shape[-1], int):
            whole, window = self.of(cut[0], path, depth), cut[1]
            return None if whole.scaled else whole.map(lambda array: array[..., window])
        if path is not None and _keeps_last_axis(node):
            return self.of(node.inputs[0], (node, *path), depth)
        if node.op not in ("Add", "Sum", "Sub", "Neg", "Mul"):
            return None
        if node.op == "Mul":
            for x, factor in (node.inputs, node.inputs[::-1]):
                if (vector := row_vector(factor, width)) is not None and (form := term(x)):
                    return form * vector
            return None
        terms = [form for x in node.inputs if (form := term(x))]
        if len(terms) < len(node.inputs):
            return None
        if node.op in ("Sub", "Neg"):
            terms[-1] *= -1
        return sum(terms[1:], terms[0])


def _keeps_last_axis(node: Node) -> bool:
    last = node.output.rank - 1
    if node.op == "Transpose":
        return permutation(node)[-1] == last
    if node.op == "Gather":
        return node.inputs[0].shape is not None and node.inputs[0].rank == last + 1 and axis_of(node, 0) != last
    return node.op == "Slice" and succeeds(windows, node) and last not in windows(node)
