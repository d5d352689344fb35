"""The backward sweep over a run of nodes."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from onnxloop.errors import OnnxloopError
from onnxloop.gradient.loops import reverse_loop
from onnxloop.gradient.paths import between
from onnxloop.gradient.saving import needs, recompute
from onnxloop.gradient.sums import Parts, total
from onnxloop.graph.ir import TENSOR, Graph, Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import UnknownError, operator_of
from onnxloop.ops.terms import Term
from onnxloop.passes.known_branch import is_if

OLDEST_OPSET = 16  # the first in which a scatter can add


def backpropagate(
    nodes: Sequence[Node], seeds: Mapping[Value, Value], wrt: Sequence[Value], build: Builder
) -> list[Value]:
    """Append the vector-Jacobian product of `nodes`: from the gradients `seeds` of some values, those of `wrt`.

    The nodes are inferred and in order, and their loops are in the loop view. What is appended reads their values.
    """
    parts = _sweep(between(nodes, wrt, seeds), nodes, seeds.items(), build)
    return [total(parts[value], value, build).value for value in wrt]


def _sweep(path: set[Value], nodes: Sequence[Node], seeds: Iterable[tuple[Value, Value]], build: Builder) -> Parts:
    parts = Parts(list)
    for value, seed in seeds:
        if value in path:
            parts[value].append(Term(seed, build))
    for node in reversed(nodes):
        if not any(parts[value] for value in node.outputs) or path.isdisjoint(node.reads()):
            continue
        try:
            _require_tensors(node, path)
            gradients = [total(parts[value], value, build) if parts[value] else None for value in node.outputs]
            _reverse(node, gradients, path, parts, build)
        except UnknownError as reason:
            raise OnnxloopError(f"{node} has no derivative{f': {reason}' if reason.args else ''}") from None
    return parts


def _require_tensors(node: Node, path: set[Value]) -> None:
    if not isinstance(node, Loop) and not is_if(node) and not operator_of(node).differentiable:
        raise UnknownError
    ends = [value for body in node.bodies for value in body.inputs + body.outputs]
    for value in filter(None, [*node.inputs, *node.outputs, *ends]):
        if (value in path or not node.bodies) and (value.type != TENSOR or value.shape is None or value.dtype is None):
            raise UnknownError(f"'{value.name}' is not a tensor of known rank")


def _reverse(node: Node, gradients: list[Term | None], path: set[Value], parts: Parts, build: Builder) -> None:
    given = {value: gradient.value for value, gradient in zip(node.outputs, gradients, strict=True) if gradient}
    for value, gradient in given.items():
        if gradient.producer and gradient.name == gradient.producer.op.lower():  # a name for reports
            gradient.name = f"{value.name}.grad"
    if isinstance(node, Loop):
        for value, gradient in reverse_loop(node, given, path, partial(_sweep, path), build):
            parts[value].append(Term(gradient, build))
    elif node.bodies:
        wanted = [value for value in dict.fromkeys(node.reads()) if value in path]
        branches = (partial(_reverse_branch, node.attrs[name], given, wanted, path) for name in _BRANCHES)
        for value, gradient in zip(wanted, build.choose(node.inputs[0], *branches), strict=True):
            parts[value].append(Term(gradient, build))
    else:
        operator = operator_of(node)
        for position, value in enumerate(node.inputs):
            if value in path and operator.passes_gradient(node, position):
                parts[value] += operator.derivatives(node, position, gradients)


_BRANCHES = ("then_branch", "else_branch")


def _reverse_branch(
    forward: Graph, given: Mapping[Value, Value], wanted: Sequence[Value], path: set[Value], build: Builder
) -> list[Value]:
    """An If keeps nothing: its backward branch computes again what it needs."""
    assert forward.parent
    results = zip(forward.outputs, forward.parent.outputs, strict=True)
    parts = _sweep(
        path, forward.live_nodes(), [(inner, given[outer]) for inner, outer in results if outer in given], build
    )
    build.graph.set_outputs(total(parts[value], value, build).value for value in wanted)
    recompute(forward, build.graph, needs(forward, build.graph), {})
    return build.graph.outputs
