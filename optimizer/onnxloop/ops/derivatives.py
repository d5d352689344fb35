"""The derivatives of the elementwise operators. At a kink they are what PyTorch's autograd gives."""

import functools
import math
from collections.abc import Callable

from onnxloop.graph.ir import Node
from onnxloop.graph.scalar import FLOAT32
from onnxloop.ops.terms import Term

# From the node, the position of an input, the gradient of the output, the output and the inputs.
Derivative = Callable[..., Term]
PIECEWISE_CONSTANT = frozenset({"Ceil", "Floor", "Round", "Sign"})
SELU_ALPHA, SELU_GAMMA = 1.6732631921768188, 1.0507010221481323
GELU_CUBIC = 0.044715


def _cosine(x: Term) -> Term:
    return x.op("Cos") if x.value.dtype == FLOAT32 else (x + math.pi / 2).op("Sin")  # ONNX Runtime has no double Cos


def _gaussian(x: Term, width: float) -> Term:
    return (x * x * (-1 / width)).op("Exp") * (1 / math.sqrt(math.pi * width))


def _gelu(node: Node, g: Term, _: Term, x: Term) -> Term:
    if node.attrs.get("approximate") != "tanh":
        return g * (((x * math.sqrt(0.5)).op("Erf") + 1) * 0.5 + x * _gaussian(x, 2))
    scale = math.sqrt(2 / math.pi)
    t = ((x + x * x * x * GELU_CUBIC) * scale).op("Tanh")
    return g * ((t + 1) + x * (1 - t * t) * (x * x * (3 * GELU_CUBIC) + 1) * scale) * 0.5


def _mish(_: Node, g: Term, y: Term, x: Term) -> Term:
    t = x.op("Softplus").op("Tanh")
    return g * (t + x * (1 - t * t) * x.op("Sigmoid"))


def _swish(node: Node, g: Term, y: Term, x: Term) -> Term:
    alpha = node.attrs.get("alpha", 1.0)
    gate = (x * alpha).op("Sigmoid")
    return g * (gate + y * (1 - gate) * alpha)


def _selu(node: Node, g: Term, y: Term, x: Term) -> Term:
    gamma = node.attrs.get("gamma", SELU_GAMMA)
    return (g * gamma).where(x > 0, g * (y + node.attrs.get("alpha", SELU_ALPHA) * gamma))


def _square(x: Term) -> Term:
    return x * x


def _extreme(node: Node, position: int, g: Term, _: Term, *xs: Term) -> Term:
    """Compares the inputs with each other: an output that was saved need not equal an input that was recomputed."""
    if len(xs) == 1:
        return g
    x, rest = xs[position], functools.reduce(lambda a, b: a.op(node.op, b), xs[:position] + xs[position + 1 :])
    wins, loses = (x > rest, rest > x) if node.op == "Max" else (rest > x, x > rest)
    if len(xs) == 2:
        return g.where(wins, (g * 0.5).unless(loses))
    return (g / functools.reduce(Term.__add__, [x.op("Equal", other).cast(g.value.dtype) for other in xs])).unless(
        loses
    )


def _clip(node: Node, position: int, g: Term, _: Term, x: Term, *bounds: Term | None) -> Term:
    low, high = (*bounds, None, None)[:2]
    if position == 2 and high:
        return g.where((x.op("Max", low) if low else x) > high)
    if position == 1 and low:
        return (g.unless(low > high) if high else g).where(x < low)
    g = g.unless(x < low) if low else g
    return g.unless(x > high) if high else g


def _power(node: Node, position: int, g: Term, y: Term, x: Term, exponent: Term) -> Term:
    x = x.cast(y.value.dtype)
    if position:
        return (g * y * x.op("Log")).unless(x.op("Equal", 0))
    if (known := exponent.value.array) is not None and known.size == 1 and known.item() in (1, 2, 3):
        return math.prod([x] * (int(known.item()) - 1), start=g * known.item())
    exponent = exponent.cast(y.value.dtype)
    return (g * exponent * x.op("Pow", exponent - 1)).unless(exponent.op("Equal", 0))


_UNARY: dict[str, Callable[[Node, Term, Term, Term], Term]] = {
    "Abs": lambda n, g, y, x: g * x.op("Sign"),
    "Acos": lambda n, g, y, x: -g / (1 - x * x).op("Sqrt"),
    "Acosh": lambda n, g, y, x: g / (x * x - 1).op("Sqrt"),
    "Asin": lambda n, g, y, x: g / (1 - x * x).op("Sqrt"),
    "Asinh": lambda n, g, y, x: g / (x * x + 1).op("Sqrt"),
    "Atan": lambda n, g, y, x: g / (x * x + 1),
    "Atanh": lambda n, g, y, x: g / (1 - x * x),
    "Cast": lambda n, g, y, x: g,
    "Celu": lambda n, g, y, x: g.where(x > 0, g * (y / n.attrs.get("alpha", 1.0) + 1)),
    "Cos": lambda n, g, y, x: -g * x.op("Sin"),
    "Cosh": lambda n, g, y, x: g * x.op("Sinh"),
    "Elu": lambda n, g, y, x: g.where(x > 0, g * (y + n.attrs.get("alpha", 1.0))),
    "Erf": lambda n, g, y, x: g * _gaussian(x, 1) * 2,
    "Exp": lambda n, g, y, x: g * y,
    "Gelu": _gelu,
    "HardSigmoid": lambda n, g, y, x: (g * n.attrs.get("alpha", 0.2)).where((y > 0).op("And", y < 1)),
    "HardSwish": lambda n, g, y, x: (g * (x * (1 / 3) + 0.5)).where(x < 3, g).where(x > -3),
    "LeakyRelu": lambda n, g, y, x: g.where(x > 0, g * n.attrs.get("alpha", 0.01)),
    "Log": lambda n, g, y, x: g / x,
    "Mish": _mish,
    "Neg": lambda n, g, y, x: -g,
    "Reciprocal": lambda n, g, y, x: -g * y * y,
    "Relu": lambda n, g, y, x: g.where(y > 0),
    "Selu": _selu,
    "Sigmoid": lambda n, g, y, x: g * (y * (1 - y)),
    "Sin": lambda n, g, y, x: g * _cosine(x),
    "Sinh": lambda n, g, y, x: g * x.op("Cosh"),
    "Softplus": lambda n, g, y, x: g * x.op("Sigmoid"),
    "Softsign": lambda n, g, y, x: g / _square(x.op("Abs") + 1),
    "Sqrt": lambda n, g, y, x: g * 0.5 / y,
    "Swish": _swish,
    "Tan": lambda n, g, y, x: g * (y * y + 1),
    "Tanh": lambda n, g, y, x: g * (1 - y * y),
    "ThresholdedRelu": lambda n, g, y, x: g.where(x > n.attrs.get("alpha", 1.0)),
}


def _of_only_input(rule: Callable[[Node, Term, Term, Term], Term]) -> Derivative:
    return lambda node, _, g, y, x: rule(node, g, y, x)


DERIVATIVES: dict[str, Derivative] = {
    **{name: _of_only_input(rule) for name, rule in _UNARY.items()},
    "Add": lambda n, i, g, *_: g,
    "Clip": _clip,
    "Div": lambda n, i, g, y, a, b: -(g / b) * y if i else g / b,
    "Max": _extreme,
    "Mean": lambda n, i, g, y, *xs: g / len(xs),
    "Min": _extreme,
    "Mod": lambda n, i, g, y, a, b: g * ((y - a) / b) if i else g,
    "Mul": lambda n, i, g, y, *xs: g * xs[1 - i],
    "Pow": _power,
    "PRelu": lambda n, i, g, y, x, slope: (g * x).unless(x > 0) if i else g.where(x > 0, g * slope),
    "Sub": lambda n, i, g, *_: -g if i else g,
    "Sum": lambda n, i, g, *_: g,
    "Where": lambda n, i, g, y, condition, *_: g.where(condition) if i == 1 else g.unless(condition),
}
