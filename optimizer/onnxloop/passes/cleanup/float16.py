"""ONNX Runtime's CPU provider computes on float16 in float32, and rounds only what leaves a graph.

a = Mul(x, x);  y = Sqrt(a)   ->   w = Cast(x, float32);  y = Cast(Sqrt(Mul(w, w)), float16)

Spelling that out lets work move in and out of loops and kernels without being rounded on the way.
"""

from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.graph.scalar import FLOAT16, FLOAT32
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import Operator, operator_of
from onnxloop.passes.rewriting import Context, sweep


def widen_float16(graph: Graph, context: Context) -> None:
    """Where nothing moves, the graph stays as it is, and fast on devices that compute in float16."""
    if context.settings.for_kernels or any(node.bodies for node in graph.live_nodes()):
        widen(graph, context)


def widen(graph: Graph, context: Context) -> bool:
    """Whether anything changed."""
    wide: dict[Value, Value] = {}  # what each rounded result was before

    def rule(node: Node, build: Builder, _: Context) -> None:
        halves = [value for value in node.inputs if value and value.dtype == FLOAT16]
        unrounded = {value: wide[value] for value in halves if value in wide and value.graph is node.graph}
        computes = node.op != "Cast" and not operator_of(node).moves_data_only
        if not halves or not _can_widen(node) or not (computes or unrounded):
            return
        inputs = [(unrounded.get(x) or build.cast(x, FLOAT32)) if x in halves else x for x in node.inputs]
        for old, new in zip(node.outputs, build.like(node, inputs), strict=True):
            if old:
                result = build.cast(new, FLOAT16) if old.dtype == FLOAT16 else new
                wide.update({result: new} if result is not new else {})
                old.replace_with(result)
        node.remove()
        context.done(node, "computed on float16 in float32, as ONNX Runtime does")

    if context.settings.device == "cpu" and any(x.dtype == FLOAT16 for node in graph.walk() for x in node.inputs):
        sweep(graph, rule, context)
    return bool(wide)


def _can_widen(node: Node) -> bool:
    has_formula = type(operator_of(node)).formula is not Operator.formula
    return has_formula and node.op != "EyeLike" and all(value.dtype is not None for value in node.outputs if value)
