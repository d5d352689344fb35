"""An If whose branches are cheap and cannot fail computes both and selects.

If(c) { a + 1 } else { b }   ->   Where(c, a + 1, b)
"""

from onnxloop.analysis.machine import RUNTIME
from onnxloop.analysis.signed_zero import sign_of_zero_matters
from onnxloop.graph.branch import branches_of, is_if
from onnxloop.graph.ir import Node, Value
from onnxloop.graph.scalar import BOOL, FLOAT32, FLOAT64, INT32, INT64
from onnxloop.ops.builder import Builder
from onnxloop.ops.elements import runtime_checks
from onnxloop.ops.failure import can_fail
from onnxloop.ops.table import is_pure, succeeds
from onnxloop.passes.cleanup.known_branch import inline
from onnxloop.passes.rewriting import Context, size_of

_SELECTABLE = (BOOL, FLOAT32, FLOAT64, INT32, INT64)


def speculate(node: Node, build: Builder, context: Context) -> None:
    if not is_if(node):
        return
    branches = branches_of(node)
    inner = [inner for branch in branches for inner in branch.live_nodes()]
    pairs = list(zip(*(branch.outputs for branch in branches), strict=True))
    if len(inner) > RUNTIME.branch_operators or not all(_cheap(inner_node) for inner_node in inner):
        return
    if any(a.shape is None or a.shape != b.shape or a.dtype not in _SELECTABLE or _large(a) for a, b in pairs):
        return
    condition = build.scalar(node.inputs[0])
    for branch in branches:
        inline(branch, build)
    results = zip(pairs, node.outputs, strict=True)
    node.replace_with(*(_select(build, condition, a, b, result) for (a, b), result in results))
    context.done(node, "replaced an If by Where")


def _large(value: Value) -> bool:
    return value.shape is None or size_of(value) > 2 * RUNTIME.operator_elements


def _cheap(node: Node) -> bool:
    if node.bodies or any(map(_large, filter(None, node.inputs + node.outputs))):
        return False
    return is_pure(node) and not can_fail(node) and succeeds(runtime_checks, node) and not runtime_checks(node)


def _select(build: Builder, condition: Value, a: Value, b: Value, result: Value) -> Value:
    if a.dtype.kind == "f" and sign_of_zero_matters(result):  # ONNX Runtime's Where turns -0 into 0
        both = build.concat([build.unsqueeze(value, [0]) for value in (b, a)], 0)
        return build.op("Gather", both, build.cast(condition, INT64))
    if a.dtype != BOOL:
        return build.op("Where", condition, a, b)
    if b.ints == [0]:  # `c and a`, in a form that counted loops are recognized from
        return build.op("And", condition, a)
    if a.ints == [1]:
        return build.op("Or", condition, b)
    return build.op("Or", build.op("And", condition, a), build.op("And", build.op("Not", condition), b))
