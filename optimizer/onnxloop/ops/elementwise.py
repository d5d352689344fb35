"""Operators whose every element depends on the same position of their broadcast inputs."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from onnxloop.graph.ir import Node, Value
from onnxloop.graph.scalar import BOOL, FLOAT64, Expr, apply, cast, select
from onnxloop.graph.symbolic import Shape, broadcast
from onnxloop.ops.derivatives import DERIVATIVES, GELU_CUBIC, PIECEWISE_CONSTANT, SELU_ALPHA, SELU_GAMMA
from onnxloop.ops.emitter import Emitter
from onnxloop.ops.table import OPERATORS, Operator, PartialShape, Reader, Tensors, read_as
from onnxloop.ops.terms import Part, Term


def broadcast_shapes(*shapes: Shape) -> Shape:
    columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(reversed([broadcast(*column) for column in columns]))


class Elementwise(Operator):
    def __init__(self, element: Callable[..., Expr], dtype: Callable[[Node], Any] | None = None):
        """`element` takes the node, then an expression for each input, None for an absent one."""
        self.element, self.dtype = element, dtype

    def shapes(self, node: Node) -> Sequence[PartialShape]:
        return [broadcast_shapes(*(value.shape for value in node.inputs if value))]

    def dtypes(self, node: Node) -> Sequence[Any]:
        return [self.dtype(node) if self.dtype else node.inputs[0].dtype]

    def can_fail(self, node: Node) -> bool:
        return node.inputs[0].dtype is None or node.inputs[0].dtype.kind == "O"  # text that is no number

    def mixes(self, node: Node, position: int, axis: int) -> bool:
        return False

    def batches(self, node: Node, batched: Sequence[bool]) -> bool:
        return node.op not in ("Clip", "PRelu") or (batched[0] and not any(batched[1:]))

    def batch(self, node: Node, build: Emitter, inputs: Sequence[Value], batched: Sequence[bool]) -> Sequence[Value]:
        rank = node.output.rank + 1
        return build.like(
            node, [build.align_rank(x, rank) if has else x for x, has in zip(inputs, batched, strict=True)]
        )

    def formula(self, node: Node, tensors: Tensors) -> Sequence[Reader]:
        operands = [read_as(tensors, value, node.output.shape) if value else None for value in node.inputs]
        return [lambda at: self.element(node, *(operand and operand(at) for operand in operands))]

    def passes_gradient(self, node: Node, position: int) -> bool:
        return node.op not in PIECEWISE_CONSTANT

    def derivative(self, node: Node, position: int, g: Term) -> Part:
        operands = (g.of(value) if value else None for value in (node.output, *node.inputs))
        return DERIVATIVES[node.op](node, position, g, *operands).summed_to(node.inputs[position].shape)


class Division(Elementwise):
    def can_fail(self, node: Node) -> bool:
        divisor = node.inputs[1]
        if divisor.dtype is not None and divisor.dtype.kind == "f":
            return False
        return divisor.array is None or bool(np.isin(divisor.array, (0, -1)).any())

    def fails_without_rows(self, node: Node, batched: Sequence[bool]) -> bool:
        return self.can_fail(node) and not batched[1]

    def formula(self, node: Node, tensors: Tensors) -> Sequence[Reader]:
        if self.can_fail(node):
            divisor = tensors.read(node.inputs[1])
            tensors.require(node.inputs[1].shape, lambda at: ~divisor(at).equals(0), "integer division by zero")
        return super().formula(node, tensors)


def _primitive(op: str, _: Node, *args: Expr) -> Expr:
    return apply(op, *args)


def _variadic(op: str, _: Node, *args: Expr) -> Expr:
    return reduce(partial(apply, op), args)


def _modulo(node: Node, a: Expr, b: Expr) -> Expr:
    rest = apply("rem", a, b)
    if node.attrs.get("fmod", 0):
        return rest
    return select(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


def _power(node: Node, base: Expr, exponent: Expr) -> Expr:
    if exponent.op == "index" and exponent.data in (1, 2, 3):
        return reduce(Expr.__mul__, [base] * exponent.data)
    if base.dtype.kind != "f":
        return cast(apply("pow", cast(base, FLOAT64), cast(exponent, FLOAT64)), base.dtype)
    return apply("pow", base, cast(exponent, base.dtype))


def _clamp(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    """A NaN in `x` stays; a NaN bound is ignored."""
    x = select(x < low, x.like(low), x)
    return select(x > high, x.like(high), x)


def _clip(node: Node, x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    dtype = node.output.dtype
    limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return _clamp(x, low or limits.min, high or limits.max)


def _softplus(x: Expr) -> Expr:
    return select(x > 0, x, 0) + apply("log1p", apply("exp", -apply("abs", x)))


def _elu(x: Expr, alpha: float) -> Expr:
    return select(x < 0, (apply("exp", x) - 1) * alpha, x)


def _gelu(node: Node, x: Expr) -> Expr:
    if node.attrs.get("approximate") == "tanh":
        return x * 0.5 * (apply("tanh", (x + x * x * x * GELU_CUBIC) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _is_infinite(node: Node, x: Expr) -> Expr:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if node.attrs.get(name, 1)]
    return reduce(Expr.__or__, [x.equals(sign * math.inf) for sign in signs], x < x)


def _cast(node: Node, x: Expr) -> Expr:
    return cast(x, node.output.dtype)


_PRIMITIVES = (
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Mul Neg Not Or Round Sigmoid Sin "
    "Sinh Sqrt Sub Tan Tanh Xor"
)
_FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: partial(_primitive, name.lower()) for name in _PRIMITIVES.split()},
    **{f"Bitwise{name}": partial(_primitive, name.lower()) for name in ("And", "Or", "Xor", "Not")},
    "Celu": lambda n, x: select(x < 0, _elu(x / n.attrs.get("alpha", 1.0), n.attrs.get("alpha", 1.0)), x),
    "Clip": _clip,
    "Elu": lambda n, x: _elu(x, n.attrs.get("alpha", 1.0)),
    "Gelu": _gelu,
    "HardSigmoid": lambda n, x: _clamp(x * n.attrs.get("alpha", 0.2) + n.attrs.get("beta", 0.5), 0, 1),
    "HardSwish": lambda _, x: x * _clamp(x * (1 / 6) + 0.5, 0, 1),
    "LeakyRelu": lambda n, x: select(x < 0, x * n.attrs.get("alpha", 0.01), x),
    "Max": partial(_variadic, "max"),
    "Mean": lambda n, *xs: _variadic("add", n, *xs) / len(xs),
    "Min": partial(_variadic, "min"),
    "Mish": lambda _, x: x * apply("tanh", _softplus(x)),
    "Pow": _power,
    "PRelu": lambda _, x, slope: select(x < 0, x * slope, x),
    "Reciprocal": lambda _, x: x.like(1) / x,
    "Relu": lambda _, x: select(x < 0, x.like(0), x),
    "Selu": lambda n, x: _elu(x, n.attrs.get("alpha", SELU_ALPHA)) * n.attrs.get("gamma", SELU_GAMMA),
    "Sign": lambda _, x: select(x > 0, x.like(1), select(x < 0, x.like(0) - 1, apply("abs", x))),
    "Softplus": lambda _, x: _softplus(x),
    "Softsign": lambda _, x: x / (apply("abs", x) + 1),
    "Sum": partial(_variadic, "add"),
    "Swish": lambda n, x: x * apply("sigmoid", x * n.attrs.get("alpha", 1.0)),
    "ThresholdedRelu": lambda n, x: select(x > n.attrs.get("alpha", 1.0), x, 0),
}
_PREDICATES: dict[str, Callable[..., Expr]] = {
    "Equal": lambda _, a, b: a.equals(b),
    "Greater": lambda _, a, b: a > b,
    "GreaterOrEqual": lambda _, a, b: a >= b,
    "IsInf": _is_infinite,
    "IsNaN": lambda _, x: ~x.equals(x),
    "Less": lambda _, a, b: a < b,
    "LessOrEqual": lambda _, a, b: a <= b,
}
OPERATORS.update({name: Elementwise(element) for name, element in _FORMULAS.items()})
OPERATORS.update({name: Elementwise(element, lambda _: BOOL) for name, element in _PREDICATES.items()})
OPERATORS.update(
    Cast=Elementwise(_cast, lambda node: onnx.helper.tensor_dtype_to_np_dtype(node.attrs["to"])),
    Div=Division(partial(_primitive, "div")),
    Mod=Division(_modulo),
    Where=Elementwise(lambda _, *args: select(*args), lambda node: node.inputs[1].dtype),
)


def is_elementwise(node: Node) -> bool:
    return not node.domain and isinstance(OPERATORS.get(node.op), Elementwise)
