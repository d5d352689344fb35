"""ONNX Runtime's CPU provider computes on float16 in float32, and rounds only what leaves a graph.

a = Mul(x, x);  y = Sqrt(a)   ->   w = Cast(x, float32);  y = Cast(Sqrt(Mul(w, w)), float16)

Spelling that out lets work move in and out of loops and kernels without being rounded on the way.
"""

from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.graph.scalar import FLOAT16, FLOAT32
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import Operator, operator_of
from onnxloop.passes.rewriting import Context, sweep


def has_float16_arithmetic(graph: Graph, context: Context) -> bool:
    """On a GPU each operator rounds, wherever it stands."""
    return context.settings.device == "cpu" and any(_computes(node) and _can_widen(node) for node in graph.walk())


def widen_around_loops(graph: Graph, context: Context) -> None:
    """Where nothing moves, the graph stays as it is, and fast on devices that compute in float16."""
    if any(node.bodies for node in graph.live_nodes()):
        widen(graph, context)


def widen(graph: Graph, context: Context) -> None:
    wide: dict[Value, Value] = {}  # what each rounded result was before

    def rule(node: Node, build: Builder, _: Context) -> None:
        halves = [value for value in node.inputs if value and value.dtype == FLOAT16]
        unrounded = {value: wide[value] for value in halves if value in wide and value.graph is node.graph}
        if not (_computes(node) or unrounded) or not _can_widen(node):
            return
        inputs = [(unrounded.get(x) or build.cast(x, FLOAT32)) if x in halves else x for x in node.inputs]
        for old, new in zip(node.outputs, build.like(node, inputs), strict=True):
            if old:
                result = build.cast(new, FLOAT16) if old.dtype == FLOAT16 else new
                wide.update({result: new} if result is not new else {})
                old.replace_with(result)
        node.remove()
        context.done(node, "computed on float16 in float32, as ONNX Runtime does")

    if has_float16_arithmetic(graph, context):
        sweep(graph, rule, context)


def _computes(node: Node) -> bool:
    reads_float16 = any(value.dtype is not None and value.dtype == FLOAT16 for value in node.inputs)
    return reads_float16 and node.op != "Cast" and not operator_of(node).moves_data_only


def _can_widen(node: Node) -> bool:
    has_formula = type(operator_of(node)).formula is not Operator.formula
    return has_formula and node.op != "EyeLike" and all(value.dtype is not None for value in node.outputs if value)
