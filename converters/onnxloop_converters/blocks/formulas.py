"""Operators in terms of simpler ones: those that ONNX lacks, and those that ONNX Runtime has for float32 only."""

import math
from collections.abc import Callable
from typing import Any

from onnxloop.graph.ir import Node, Value, constant
from onnxloop.ops.builder import Builder


class Term:
    """A value with Python's arithmetic. Numbers take its type."""

    def __init__(self, build: Builder, value: Value):
        self.build, self.value = build, value

    def __call__(self, op: str, *others: "Term | float") -> "Term":
        return Term(self.build, self.build.op(op, self.value, *(self.like(other).value for other in others)))

    def like(self, other: "Term | float") -> "Term":
        return other if isinstance(other, Term) else Term(self.build, constant(other, self.value.dtype))

    def where(self, condition: "Term", otherwise: "Term | float") -> "Term":
        return condition("Where", self, self.like(otherwise))

    def __add__(self, other: "Term | float") -> "Term":
        return self("Add", other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self("Sub", other)

    def __mul__(self, other: "Term | float") -> "Term":
        return self("Mul", other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self("Div", other)

    def __rsub__(self, other: float) -> "Term":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Term":
        return self.like(other) / self

    def __neg__(self) -> "Term":
        return self("Neg")

    def __lt__(self, other: "Term | float") -> "Term":
        return self("Less", other)

    def __gt__(self, other: "Term | float") -> "Term":
        return self("Greater", other)


def log1p(x: Term) -> Term:
    """The rounding of 1 + x cancels in the quotient, which keeps small arguments exact."""
    whole = x + 1
    corrected = whole("Log") * (x / (whole - 1))
    return x.where(whole("Equal", 1)("Or", x("Equal", math.inf)), corrected)


def expm1(x: Term) -> Term:
    half = (x * 0.5)("Tanh")
    return (half * 2 / (1 - half)).where(x("Abs") < 0.5, x("Exp") - 1)


def softplus(x: Term) -> Term:
    return x("Max", 0) + log1p((-x("Abs"))("Exp"))


def elu(x: Term, alpha: float) -> Term:
    return (expm1(x) * alpha).where(x < 0, x)


def selu(x: Term, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Term:
    return elu(x, alpha) * gamma


def asinh(x: Term) -> Term:
    size = x("Abs")
    return x("Sign") * log1p(size + size * size / ((size * size + 1)("Sqrt") + 1))


def _on_terms(formula: Callable[..., Term]) -> Callable[[Builder, Node], Value]:
    return lambda build, node: formula(*(Term(build, value) for value in node.inputs), **node.attrs).value


_FORMULAS: dict[str, Any] = {
    "Acosh": lambda x: (x + (x - 1)("Sqrt") * (x + 1)("Sqrt"))("Log"),
    "Asinh": asinh,
    "Atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "Ceil": lambda x: -((-x)("Floor")),
    "Cosh": lambda x: (x("Exp") + (-x)("Exp")) * 0.5,
    "Elu": lambda x, alpha=1.0: elu(x, alpha),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (x * alpha + beta)("Clip", 0, 1),
    "LeakyRelu": lambda x, alpha=0.01: (x * alpha).where(x < 0, x),
    "Relu": lambda x: x("Max", 0),
    "Selu": selu,
    "Sinh": lambda x: (expm1(x) - expm1(-x)) * 0.5,
    "Softplus": softplus,
    "Softsign": lambda x: x / (x("Abs") + 1),
    "Tan": lambda x: x("Sin") / x("Cos"),
}
FORMULAS = {op: _on_terms(formula) for op, formula in _FORMULAS.items()}
