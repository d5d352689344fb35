"""What keeps a node out of every kernel."""

from typing import NamedTuple

from onnxloop.graph.branch import is_if
from onnxloop.graph.ir import TENSOR, Node, is_plain
from onnxloop.graph.loop import Loop
from onnxloop.graph.symbolic import at_most, product, symbols
from onnxloop.kernels.cost import CompileTime
from onnxloop.kernels.ir import Nest, walk
from onnxloop.kernels.lower import cells
from onnxloop.kernels.lower.growth import Bounds
from onnxloop.kernels.lower.invoking import require_invocable
from onnxloop.kernels.lower.operators import lower
from onnxloop.kernels.lower.outline import results_of
from onnxloop.kernels.lower.selections import is_selection
from onnxloop.kernels.procedures import outline_layers, procedures_of
from onnxloop.ops.elements import runtime_checks
from onnxloop.ops.recurrent import is_any_cell
from onnxloop.ops.table import UnknownError, is_listed, succeeds

KERNEL_SECONDS = 23  # the budget for the estimated time to compile one
# ONNX Runtime packs their weights or fuses them with their neighbours, and does neither for a call.
_FASTER_IN_A_GRAPH = ("Conv", "ConvTranspose", "DequantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul")
_TINY = 2**10  # elements of an operand, which take less time to pack than a step's other operators take to start


class Obstacle(NamedTuple):
    node: Node
    reason: str


def obstacle(node: Node, device: str = "cpu") -> Obstacle | None:
    """The first node, at any depth, that keeps `node` out of a kernel."""
    # A cause comes before what it unsettles: an unknown operator before its states' readers, and those before the loop.
    inner = sorted(node.walk(), key=lambda part: (bool(part.bodies), is_listed(part) or is_any_cell(part)))
    too_long = Obstacle(node, f"its {len(inner):,} nodes would take too long to compile")
    if (is_long := compile_time([node]).seconds > KERNEL_SECONDS) and not isinstance(node, Loop):
        return too_long
    try:
        for part in inner:
            _require_formula(part, invokes=device == "cpu" and isinstance(node, Loop))
        if isinstance(part := node, Loop):
            bounds = Bounds([node])
            for part in inner:
                _require_bounded_sizes(part, bounds)
            if is_long and _time_with_shared_layers(part := node, device).seconds > KERNEL_SECONDS:
                return too_long
        else:
            for part in inner:
                _require_fixed_sizes(part, node)
    except UnknownError as error:
        return Obstacle(part, str(error))
    return None


def _time_with_shared_layers(loop: Node, device: str) -> CompileTime:
    program = outline_layers(lower([loop], results_of([loop]), device).program)
    blocks = [program.body, *(procedure.body for procedure in procedures_of(program.body))]
    return CompileTime(sum(isinstance(statement, Nest) for block in blocks for statement in walk(block)))


def _require_formula(node: Node, invokes: bool) -> None:
    """Or else, if the kernel `invokes`, an operator of ONNX Runtime's that it can call."""
    if not (node.bodies or is_any_cell(node) or is_listed(node) or (invokes and not node.domain)):
        raise UnknownError(f"kernels have no {node.op}")
    for value in filter(None, [*node.inputs, *node.outputs, *(v for body in node.bodies for v in body.outputs)]):
        if value.type != TENSOR or value.shape is None or not is_plain(value.dtype):
            lacking = "" if node.bodies or is_any_cell(node) or is_listed(node) else f"kernels have no {node.op}, and "
            raise UnknownError(f"{lacking}'{value.name}' is not a numeric tensor of known rank")
    if node.bodies and not (isinstance(node, Loop) or is_if(node)):
        raise UnknownError(f"kernels have no {node.op} of this form")
    formula = cells.activations if is_any_cell(node) else runtime_checks
    if not node.bodies and not (invokes and is_selection(node)) and not succeeds(formula, node):
        in_graph = node.domain or is_any_cell(node) or (node.op in _FASTER_IN_A_GRAPH and not _is_tiny(node))
        (require_invocable if invokes and not in_graph else formula)(node)


def _is_tiny(node: Node) -> bool:
    return all(at_most(product(value.shape), _TINY) for value in node.inputs if value)


def _require_bounded_sizes(node: Node, bounds: Bounds) -> None:
    for value in filter(None, node.outputs):
        bounds.shape(value)


def _require_fixed_sizes(node: Node, root: Node) -> None:
    """All memory is set aside before the kernel starts, except for the rows of a loop with an early exit."""
    if isinstance(node, Loop) and (changing := [c.current for c in node.carries if not node.keeps_shape(c)]):
        raise UnknownError(f"the shape of '{changing[0].name}' may change from step to step")
    for value in filter(None, node.outputs):
        for symbol in symbols(*value.shape):
            origin = symbol.origin[0]
            inside = origin.producer is root or any(body.defines(origin) for body in root.bodies)
            if inside and not (node is root and isinstance(root, Loop) and symbol is root.count_symbol):
                raise UnknownError(f"the shape of '{value.name}' depends on data or on the step")


def is_recurrent(node: Node) -> bool:
    return isinstance(node, Loop) or is_any_cell(node)


def compile_time(group: list[Node]) -> CompileTime:
    nodes = sum(len(node.walk()) for node in group)
    return CompileTime(nodes, len(group), sum(map(is_recurrent, group)))
