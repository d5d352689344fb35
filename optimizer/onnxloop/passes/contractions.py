"""Sums of products become MatMul, which runtimes have tuned far more than anything else.

loop { ReduceSum(S[K,N] * k[K,1], axis 0) }   ->   loop { k[1,K] @ S }
Conv(x[B,C,4], W)                              ->   Flatten(x) @ a matrix that holds W at each position
"""

import numpy as np

from onnxloop.graph.ir import Node, Value, constant
from onnxloop.graph.scalar import FLOAT32
from onnxloop.graph.symbolic import Dim, estimate, product
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context
from onnxloop.passes.steps import only_reader, reduced_axes, step_of

_FEWEST_ELEMENTS = 256  # of each matrix: runtimes multiply a stack of matrices one at a time
_MOST_POSITIONS = 8  # of a Conv's output: with more, its own product is wide enough
_MOST_WASTE = 2  # how many times the Conv's arithmetic the matrix may take
_MOST_WEIGHTS = 2**19


def contract(node: Node, build: Builder, context: Context) -> None:
    if context.settings.for_kernels or node.domain or node.op not in ("ReduceSum", "Conv"):
        return
    if node.output.dtype != FLOAT32 or any(value.shape is None for value in node.inputs + node.outputs if value):
        return
    if result := (_sum_as_product if node.op == "ReduceSum" else _conv_as_product)(node, build):
        context.done(node, f"turned a {node.op} into MatMul")
        node.replace_with(result)


def _sum_as_product(node: Node, build: Builder) -> Value | None:
    terms = node.inputs[0]
    inner, axes = terms.made_by("Mul"), reduced_axes(node) if terms.rank >= 2 else []
    if not inner or not step_of(node) or only_reader(terms) is not node or len(axes) != 1:
        return None
    side = axes[0] - terms.rank
    if side < -2 or estimate(product(terms.shape[-2:])) < _FEWEST_ELEMENTS:
        return None
    stack, length = terms.shape[:-2], terms.shape[side]
    along: tuple[Dim, Dim] = (length, 1) if side == -2 else (1, length)
    for matrix, vector in (inner.inputs, inner.inputs[::-1]):
        shape = (1,) * (terms.rank - vector.rank) + vector.shape
        fits = matrix.shape[-2:] == terms.shape[-2:] and matrix.shape[:-2] in (stack, ()) and shape == (*stack, *along)
        if fits:
            turned = build.reshape(vector, (*stack, *along[::-1]))
            factors = (turned, matrix) if side == -2 else (matrix, turned)
            return build.reshape(build.op("MatMul", *factors), node.output.shape)
    return None


def _conv_as_product(node: Node, build: Builder) -> Value | None:
    x, weights, attrs = node.inputs[0], node.inputs[1].array, node.attrs
    if (
        weights is None
        or weights.ndim != 3
        or attrs.get("group", 1) != 1
        or attrs.get("auto_pad", "NOTSET") != "NOTSET"
    ):
        return None
    batch, channels, length = x.shape
    filters, positions = node.output.shape[1:]
    if (
        not all(isinstance(size, int) and size for size in (channels, length, positions))
        or channels != weights.shape[1]
    ):
        return None
    if positions > _MOST_POSITIONS or length > _MOST_WASTE * weights.shape[2]:
        return None
    if channels * length * filters * positions > max(_MOST_WEIGHTS, weights.size):
        return None
    matrix = np.zeros((channels, length, filters, positions), weights.dtype)
    (stride,), (dilation,), (before, _) = (
        attrs.get("strides", [1]),
        attrs.get("dilations", [1]),
        attrs.get("pads", [0, 0]),
    )
    for position, tap in np.ndindex(positions, weights.shape[2]):
        if 0 <= (at := position * stride + tap * dilation - before) < length:
            matrix[:, at, :, position] = weights[:, :, tap].T
    flat = build.reshape(x, (batch, channels * length))
    result = build.op("MatMul", flat, constant(matrix.reshape(channels * length, -1), FLOAT32))
    result = build.reshape(result, node.output.shape)
    return build.op("Add", result, build.unsqueeze(node.inputs[2], [1])) if node.input(2) else result
