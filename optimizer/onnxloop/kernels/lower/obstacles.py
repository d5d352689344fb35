"""What keeps a node out of every kernel."""

from typing import NamedTuple

from onnxloop.graph.ir import TENSOR, Node, is_plain
from onnxloop.graph.loop import Loop
from onnxloop.graph.symbolic import symbols
from onnxloop.kernels.cost import CompileTime
from onnxloop.kernels.lower import cells
from onnxloop.ops.elements import runtime_checks
from onnxloop.ops.recurrent import is_cell
from onnxloop.ops.table import OPERATORS, UnknownError

KERNEL_SECONDS = 23  # the budget for the estimated time to compile one


class Obstacle(NamedTuple):
    node: Node
    reason: str


def obstacle(node: Node) -> Obstacle | None:
    """The first node, at any depth, that keeps `node` out of a kernel."""
    inner = sorted(node.walk(), key=lambda part: bool(part.bodies))  # a cause comes before the loop that it unsettles
    if compile_time([node]).seconds > KERNEL_SECONDS:
        return Obstacle(node, f"its {len(inner):,} nodes would take too long to compile")
    try:
        for part in inner:
            _require_formula(part)
        for part in inner:
            _require_fixed_sizes(part, node)
    except UnknownError as error:
        return Obstacle(part, str(error))
    return None


def _require_formula(node: Node) -> None:
    if not (node.bodies or is_cell(node) or (node.op in OPERATORS and not node.domain)):
        raise UnknownError(f"kernels have no {node.op}")
    for value in filter(None, [*node.inputs, *node.outputs, *(v for body in node.bodies for v in body.outputs)]):
        if value.type != TENSOR or value.shape is None or not is_plain(value.dtype):
            raise UnknownError(f"'{value.name}' is not a numeric tensor of known rank")
    if isinstance(node, Loop):
        if changing := [carry.current for carry in node.carries if not node.keeps_shape(carry)]:
            raise UnknownError(f"the shape of '{changing[0].name}' may change from step to step")
    elif node.bodies and (node.op != "If" or node.domain):
        raise UnknownError(f"kernels have no {node.op} of this form")
    elif is_cell(node):
        cells.activations(node)
    elif not node.bodies:
        runtime_checks(node)


def _require_fixed_sizes(node: Node, root: Node) -> None:
    """All memory is set aside before the kernel starts, except for the rows of a loop with an early exit."""
    for value in filter(None, node.outputs):
        for symbol in symbols(*value.shape):
            origin = symbol.origin[0]
            inside = origin.producer is root or any(body.defines(origin) for body in root.bodies)
            if inside and not (node is root and isinstance(root, Loop) and symbol is root.count_symbol):
                raise UnknownError(f"the shape of '{value.name}' depends on data or on the step")


def is_recurrent(node: Node) -> bool:
    return isinstance(node, Loop) or is_cell(node)


def compile_time(group: list[Node]) -> CompileTime:
    nodes = sum(len(node.walk()) for node in group)
    return CompileTime(nodes, len(group), sum(map(is_recurrent, group)))
