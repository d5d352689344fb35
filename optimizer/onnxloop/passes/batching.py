"""Replays nodes of a body outside the loop, for all steps at once."""

from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import is_pure, operator_of


def varying(loop: Loop, node: Node) -> list[bool]:
    return [value.graph is loop.body for value in node.inputs]


def obstacle(loop: Loop, node: Node) -> str | None:
    """Why the node cannot run for all steps at once, given its inputs at all steps."""
    if node.bodies or not is_pure(node):
        return "it has a body, is random or is unknown"
    if any(
        loop.body.outer_shape(value) is None or value.dtype is None for value in node.inputs + node.outputs if value
    ):
        return "its shapes may change from step to step"
    if not any(varying(loop, node)) or not operator_of(node).batches(node, varying(loop, node)):
        return "it has no batched form"
    return None


def replay(loop: Loop, node: Node, rows: dict[Value, Value], build: Builder) -> None:
    """`rows` holds values of the body at all steps; add the outputs of `node` to it."""
    flags = varying(loop, node)
    inputs = [rows[value] if flag else value for value, flag in zip(node.inputs, flags, strict=True)]
    rows.update(zip(node.outputs, operator_of(node).batch(node, build, inputs, flags), strict=False))


def reads_weights(loop: Loop, node: Node) -> bool:
    """Whether it is a product with an invariant factor, which gains the most from batching."""
    return node.op in ("MatMul", "Gemm", "Conv") and not all(varying(loop, node)[:2])
