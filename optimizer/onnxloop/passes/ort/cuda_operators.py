"""On CUDA, an operator without a kernel costs a loop two copies and a wait at every step. Say it with others.

loop { ArgMax(int32 x) }   ->   loop { ArgMax(Cast(x, float64)) }
loop { Tan(x) }            ->   loop { Sin(x) / Cos(x) }
"""

from collections.abc import Callable

import numpy as np
import onnx

from onnxloop.graph.ir import TENSOR, Node, Value, constant
from onnxloop.graph.loop import Loop, enclosing_loop
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context
from onnxloop.provider.table import SEQUENCE, missing_kernel, parameters, type_name

# These give the same result in any type that holds all of their operands' values.
_EXACT = frozenset(
    """ArgMax ArgMin Clip Equal GatherND Greater GreaterOrEqual Less LessOrEqual Max Min Pad Relu Tile
    Where""".split()  # noqa: SIM905
)
_WRAPPING = frozenset({"Add", "Mul", "Sub"})  # and these in any wider integer type, once they are cut again
_WIDER = tuple(map(np.dtype, ("int32", "int64", "float64")))


def replace_missing_operator(node: Node, build: Builder, context: Context) -> None:
    if node.domain or isinstance(node, Loop):
        return
    if not enclosing_loop(node.graph) or not (reason := _missing(node, _types(node.inputs), _types(node.outputs))):
        return
    if (result := _widened(node, build) or _one_hot(node, build) or _spelled(node, build)) is None:
        context.declined(node, f"{reason}, so it runs on the CPU at every step")
    else:
        node.replace_with(result)
        context.done(node, f"replaced {node.op} by operators that CUDA has")


def _types(values: list[Value]) -> list[str | None]:
    return [None if x.dtype is None else type_name(x.dtype) if x.type == TENSOR else SEQUENCE for x in values]


def _missing(node: Node, inputs: list[str | None], outputs: list[str | None]) -> str:
    return missing_kernel(node.op, node.graph.opset, inputs, outputs)


def _widened(node: Node, build: Builder) -> Value | None:
    if node.op not in _EXACT | _WRAPPING or not onnx.defs.has(node.op, build.opset):
        return None
    schema = onnx.defs.get_schema(node.op, build.opset)
    is_data = [name == "T" for name, _ in parameters(schema.inputs, _types(node.inputs))]
    dtype = node.inputs[is_data.index(True)].dtype
    if dtype is None or dtype.kind not in "biu" or dtype.itemsize > 4:  # float64 holds no wider integer
        return None
    for wide in _WIDER:
        types = [wide.name if data else None for data in is_data]
        if np.can_cast(dtype, wide) and (node.op in _EXACT or wide.kind == "i") and not _missing(node, types, []):
            inputs = [build.cast(x, wide) if x and data else x for x, data in zip(node.inputs, is_data, strict=True)]
            return build.cast(build.like(node, inputs)[0], node.output.dtype)
    return None


def _one_hot(node: Node, build: Builder) -> Value | None:
    """It takes any numbers as indices and depth, and reads them as int64."""
    if node.op != "OneHot" or _missing(node, ["int64", "int64", _types(node.inputs)[2]], []):
        return None
    return build.like(node, [*(build.cast(x, np.int64) for x in node.inputs[:2]), node.inputs[2]])[0]


class _Formula:
    """Operators on tensors and numbers of one floating-point type."""

    def __init__(self, node: Node, build: Builder) -> None:
        self._build, self._node, self.x = build, node, node.inputs[0]

    def __call__(self, op: str, *operands: Value | float) -> Value:
        return self._build.op(op, *(x if isinstance(x, Value) else constant(x, self.x.dtype) for x in operands))

    def attribute(self, name: str) -> float:
        default = onnx.defs.get_schema(self._node.op, self._build.opset).attributes[name].default_value.f
        return self._node.attrs.get(name, default)

    def mean(self) -> Value:
        return self("Div", self("Sum", *self._node.inputs), len(self._node.inputs))

    def cosh(self) -> Value:
        root = self("Exp", self("Mul", self("Abs", self.x), 0.5))  # Exp(x) itself overflows sooner than Cosh(x)
        return self("Add", self("Mul", self("Mul", root, 0.5), root), self("Div", self("Div", 0.5, root), root))

    def elu(self, exponent: Value) -> Value:
        below = self("Mul", self("Sub", self("Exp", exponent), 1), self.attribute("alpha"))
        return self("Where", self("Less", self.x, 0), below, self.x)


_FORMULAS: dict[str, Callable[[_Formula], Value]] = {
    "Celu": lambda f: f.elu(f("Div", f.x, f.attribute("alpha"))),
    "Cosh": _Formula.cosh,
    "Elu": lambda f: f.elu(f.x),
    "Mean": _Formula.mean,
    "Selu": lambda f: f("Mul", f.elu(f.x), f.attribute("gamma")),
    "Sign": lambda f: f("Where", f("Greater", f.x, 0), 1, f("Where", f("Less", f.x, 0), -1, f.x)),
    "Sinh": lambda f: f("Mul", f("Tanh", f.x), f.cosh()),
    "Tan": lambda f: f("Div", f("Sin", f.x), f("Cos", f.x)),
    "ThresholdedRelu": lambda f: f("Where", f("Greater", f.x, f.attribute("alpha")), f.x, 0),
}


def _spelled(node: Node, build: Builder) -> Value | None:
    if node.op in _FORMULAS and _types(node.inputs)[0] in ("float32", "float64"):
        return _FORMULAS[node.op](_Formula(node, build))
    return None
