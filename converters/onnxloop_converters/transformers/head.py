"""Only the last position reaches the output layer.

(MatMul(x, W) + bias)[:, -1]   ->   MatMul(x[:, -1], W) + bias
"""

from onnxloop.graph.ir import Node, Value, constant
from onnxloop.ops.builder import Builder

_POINTWISE = frozenset({"Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh"})  # biases, scales and soft caps
_PRODUCTS = frozenset({"MatMul", "MatMulInteger"})
_QUANTIZED_PRODUCTS = frozenset({"DynamicQuantizeMatMul", "MatMulBnb4", "MatMulIntegerToFloat", "MatMulNBits"})


def last_position(build: Builder, x: Value) -> Value:
    """`x[:, -1]` of a tensor with three axes. What computed the other positions is left to die."""
    node = x.producer
    if node is None or node.graph is not build.graph:
        return _last(build, x)
    if _is_product(node):
        (result,) = build.like(node, [_last(build, node.inputs[0]), *node.inputs[1:]])
    elif node.op in _POINTWISE and not node.domain and sum(not _is_row(value) for value in node.inputs) == 1:
        (result,) = build.like(node, [v if _is_row(v) else last_position(build, v) for v in node.inputs])
    else:
        return _last(build, x)
    result.declared = x.declared
    return result


def _last(build: Builder, x: Value) -> Value:
    return build.op("Gather", x, constant(-1), axis=1)


def _is_product(node: Node) -> bool:
    """With one matrix for all positions."""
    if node.domain:
        return node.domain == "com.microsoft" and node.op in _QUANTIZED_PRODUCTS
    return node.op in _PRODUCTS and len(node.inputs[1].shape or ()) == 2 and all(map(_is_row, node.inputs[2:]))


def _is_row(value: Value) -> bool:
    """Whether it is the same at every position."""
    return not value or (value.shape is not None and value.shape[:-1] in ((), (1,)))
