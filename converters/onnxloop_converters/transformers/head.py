"""Only the last position reaches the output layer.

(MatMul(x, W) + bias)[:, -1]   ->   MatMul(x[:, -1], W) + bias
"""

from onnxloop.graph.ir import Node, Value, constant
from onnxloop.ops.builder import Builder

_POINTWISE = frozenset({"Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh"})  # biases, scales and soft caps
_PRODUCTS = frozenset({"MatMul", "MatMulInteger"})
_QUANTIZED_PRODUCTS = frozenset({"DynamicQuantizeMatMul", "MatMulBnb4", "MatMulIntegerToFloat", "MatMulNBits"})


def last_position(build: Builder, x: Value) -> Value:
    """`x[:, -1]` of a tensor with three axes."""
    node = x.producer
    if node is None or node.graph is not build.graph or x.users or not (_is_product(node) or _is_pointwise(node)):
        return _last(build, x)
    inputs, is_product = node.inputs, _is_product(node)
    node.remove()  # no pass would: an operator of another domain might have effects
    if is_product:
        (result,) = build.like(node, [_last(build, inputs[0]), *inputs[1:]])
    else:
        (result,) = build.like(node, [value if _is_row(value) else last_position(build, value) for value in inputs])
    result.declared = x.declared
    return result


def _last(build: Builder, x: Value) -> Value:
    return build.op("Gather", x, constant(-1), axis=1)


def _is_pointwise(node: Node) -> bool:
    return node.op in _POINTWISE and not node.domain and sum(not _is_row(value) for value in node.inputs) == 1


def _is_product(node: Node) -> bool:
    """With one matrix for all positions."""
    if node.domain:
        return node.domain == "com.microsoft" and node.op in _QUANTIZED_PRODUCTS
    return node.op in _PRODUCTS and len(node.inputs[1].shape or ()) == 2 and all(map(_is_row, node.inputs[2:]))


def _is_row(value: Value) -> bool:
    """Whether it is the same at every position."""
    return not value or (value.shape is not None and value.shape[:-1] in ((), (1,)))
