"""Sums of products become MatMul, which runtimes have tuned far more than anything else.

loop { ReduceSum(S[K,N] * k[K,1], axis 0) }   ->   loop { k[1,K] @ S }
Conv(x[B,C,4], W)                              ->   the windows of x, one a row, @ W
"""

from onnxloop.analysis.machine import RUNTIME
from onnxloop.analysis.steps import only_reader, reduced_axes, step_of
from onnxloop.graph.ir import Node, Value, constant
from onnxloop.graph.scalar import FLOAT32
from onnxloop.graph.symbolic import Dim, estimate, product
from onnxloop.ops.builder import Builder
from onnxloop.ops.convolutions import Conv, strided_window
from onnxloop.ops.table import succeeds
from onnxloop.passes.rewriting import Context

_MOST_POSITIONS = 8  # of a Conv's output: with more, its own product is wide enough


def contract_convolution(node: Node, build: Builder, context: Context) -> None:
    if node.op == "Conv":
        contract(node, build, context)


def contract(node: Node, build: Builder, context: Context) -> None:
    if node.domain or node.op not in ("ReduceSum", "Conv"):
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
    if side < -2 or estimate(product(terms.shape[-2:])) < RUNTIME.small_matrix_elements:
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
    """A runtime's Conv multiplies for one sample at a time, and does not pack its weights."""
    x, weights = node.inputs[0], node.inputs[1].array
    if weights is None or weights.ndim != 3 or not weights.size or node.attrs.get("group", 1) != 1:
        return None
    (batch, channels, length), positions = x.shape, node.output.shape[2]
    if not isinstance(length, int) or positions not in range(1, _MOST_POSITIONS + 1) or channels != weights.shape[1]:
        return None
    if (batch == 1 and positions > 1) or not _only_twins_share_weights(node) or not succeeds(Conv().geometry, node):
        return None
    ((taps, stride, dilation, *pads),) = Conv().geometry(node)
    window = strided_window(length, positions, taps, stride, dilation, *pads)
    count, (before, after) = estimate(window.length(0)), window.margins
    frames, first = build.move_axis(x, 2, 1), estimate(window.term(0, 0)[1])
    frames = build.op("Pad", frames, constant([0, before, 0, 0, after, 0])) if before or after else frames
    starts = [window.term(position, 0)[0] for position in range(positions)]
    seen = [build.slice(frames, 1, start, start + (count - 1) * dilation + 1, dilation) for start in starts]
    matrix = constant(weights[:, :, first : first + count].T.reshape(count * channels, -1), FLOAT32)
    result = build.op("MatMul", build.reshape(build.concat(seen, 1), (batch, positions, count * channels)), matrix)
    return build.move_axis(build.op("Add", result, node.inputs[2]) if node.input(2) else result, 1, 2)


def _only_twins_share_weights(conv: Node) -> bool:
    """As in the two copies of a loop. They all become products, so the weights are still stored once."""

    def form(node: Node) -> tuple[object, ...] | None:
        shape = node.inputs[0].shape if node.op == "Conv" else None
        return shape and (node.attrs, shape[0] == 1, shape[1:])

    return all(isinstance(user, Node) and form(user) == form(conv) for user in conv.inputs[1].users)
