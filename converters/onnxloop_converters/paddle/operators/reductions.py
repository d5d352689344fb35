"""Reductions, scans along an axis, sorting and matrix products."""

import math

import numpy as np

from onnxloop.graph.ir import Node, Value, constant
from onnxloop.graph.symbolic import product
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import UnknownError, wrap_axis
from onnxloop_converters.paddle.operators.elementwise import equal
from onnxloop_converters.paddle.operators.layout import flat
from onnxloop_converters.paddle.operators.signature import DType, Positions, dtype_of, known, op
from onnxloop_converters.toolkit.formulas import Term
from onnxloop_converters.toolkit.reductions import integer_mean, position, reduction
from onnxloop_converters.toolkit.tensors import like, matmul, rank_of, reduce, shape_of, top_k


def _axes(x: Value, axes: Positions | None, everything: bool = False) -> list[int]:
    return list(range(rank_of(x))) if everything or not axes or not rank_of(x) else known(axes)


def _reduction(names: str, kind: str, logical: bool = False) -> None:
    @op(names, "X dim|axis#", keepdim="keep_dim")
    def translate(
        build: Builder,
        x: Value,
        axes: Positions,
        *,
        keepdim: bool = False,
        reduce_all: bool = False,
        dtype: DType = -1,
        version: int = 0,
    ) -> Value:
        counts = kind == "ReduceSum" and x.dtype in (np.bool_, np.int32) and not 0 < version < 2_000_000
        x = build.cast(x, bool if logical else dtype_of(dtype, np.int64 if counts else x.dtype))
        along = _axes(x, axes, reduce_all)
        if kind == "ReduceMean" and x.dtype.kind != "f":
            if 0 < version < 2_000_000:
                return integer_mean(build, x, along, keepdim)
            return build.cast(reduction(build, kind, build.cast(x, np.float32), along, keepdim), x.dtype)
        y = Term(build, reduction(build, kind, x, along, keepdim))
        return (y + y * 0 if kind == "ReduceLogSumExp" else y).value  # NaN where the largest entry is infinite


_reduction("reduce_sum/sum", "ReduceSum")
_reduction("reduce_mean/ mean", "ReduceMean")
_reduction("reduce_max/max reduce_amax/amax", "ReduceMax")
_reduction("reduce_any/any", "ReduceMax", logical=True)
_reduction("reduce_min/min reduce_amin/amin", "ReduceMin")
_reduction("reduce_all/all", "ReduceMin", logical=True)
_reduction("reduce_prod/prod", "ReduceProd")
_reduction("logsumexp", "ReduceLogSumExp")
_reduction("frobenius_norm", "ReduceL2")


@op("p_norm")
def _p_norm(
    build: Builder, x: Value, *, porder: float = 2, axis: int = -1, keepdim: bool = False, asvector: bool = False
) -> Value:
    def total(kind: str, term: Term) -> Term:
        return Term(build, reduction(build, kind, term.value, _axes(x, [axis], asvector), keepdim))

    size = Term(build, x)("Abs")
    if porder == 0:
        return total("ReduceSum", size.cast(bool).cast(x.dtype)).value
    if kind := {1: "ReduceSum", 2: "ReduceL2", math.inf: "ReduceMax", -math.inf: "ReduceMin"}.get(porder):
        return total(kind, size).value
    return total("ReduceSum", size("Pow", porder))("Pow", float(np.float32(1 / porder))).value


@op("norm", out="Out Norm")
def _normalize(build: Builder, x: Value, *, axis: int, epsilon: float = 1e-10) -> tuple[Value, Value]:
    norm = (Term(build, reduce(build, "ReduceSumSquare", x, [axis], True)) + epsilon)("Sqrt").value
    return build.op("Div", x, norm), norm


@op("squared_l2_norm")
def _squared_norm(build: Builder, x: Value) -> Value:
    return reduce(build, "ReduceSumSquare", flat(build, x), [0], True)


@op("equal_all", "X Y")
def _equal_all(build: Builder, x: Value, y: Value) -> Value:
    def everywhere(inside: Builder, a: Value, b: Value) -> Value:
        return reduce(inside, "ReduceMin", equal(inside, a, b), range(rank_of(a)))

    if rank_of(x) != rank_of(y):
        return constant(False, bool)
    alike = everywhere(build, build.op("Shape", x), build.op("Shape", y))
    return build.choose(alike, lambda inside: [everywhere(inside, x, y)], lambda _: [constant(False, bool)])[0]


def _extreme(names: str, kind: str) -> None:
    @op(names, "X axis#")
    def translate(
        build: Builder, x: Value, axes: Positions, *, keepdims: bool = False, flatten: bool = False, dtype: DType = -1
    ) -> Value:
        if flatten or not rank_of(x):
            found = build.reshape(position(build, kind, flat(build, x), 0, True), (1,) * x.rank * keepdims)
        else:
            found = position(build, kind, x, known(axes)[0], keepdims)
        return build.cast(found, dtype_of(dtype, np.int64))


_extreme("arg_max/argmax", "ArgMax")
_extreme("arg_min/argmin", "ArgMin")


@op("top_k/ top_k_v2/topk", "X K|k#", "Out Indices")
def _top_k(build: Builder, x: Value, k: Positions, *, axis: int = -1, largest: bool = True) -> tuple[Value, ...]:
    return tuple(top_k(build, x, k[0], axis, largest))


@op("argsort", out="Out Indices")
def _sort(build: Builder, x: Value, *, axis: int = -1, descending: bool = False) -> tuple[Value, ...]:
    return tuple(top_k(build, x, build.size(shape_of(x)[axis]), axis, descending))


@op("cumsum", "X axis#")
def _cumsum(
    build: Builder, x: Value, axes: Positions, *, flatten: bool = False, exclusive: bool = False, reverse: bool = False
) -> Value:
    x, axis = (flat(build, x), 0) if flatten or not rank_of(x) else (x, known(axes or [-1])[0])
    return build.op("CumSum", x, constant(axis), exclusive=int(exclusive), reverse=int(reverse))


@op("softmax")
def _softmax(build: Builder, x: Value, *, axis: int = -1) -> Value:
    return build.op("Softmax", x, axis=wrap_axis(axis, rank_of(x)))


@op("log_softmax")
def _log_softmax(build: Builder, x: Value, *, axis: int = -1) -> Value:
    return build.op("LogSoftmax", x, axis=wrap_axis(axis, rank_of(x)))


def _clipped_softmax(build: Builder, node: Node, shows: bool) -> Term | None:
    """No logit counts as more than 64 below the largest. Paddle's gradients ignore that, so this comes after them."""
    if node.op == "Softmax" and not shows:
        return None
    x, axis = node.inputs[0], node.attrs["axis"]
    shifted = Term(build, x) - Term(build, reduce(build, "ReduceMax", x, [axis], True))
    return Term(build, build.op(node.op, shifted("Max", -64).value, axis=axis))


REFINEMENTS = dict.fromkeys(["Softmax", "LogSoftmax"], _clipped_softmax)


@op("matmul matmul_v2/ bmm mv", "X Y|Vec", transpose_x="trans_x transpose_X", transpose_y="trans_y transpose_Y")
def _matmul(
    build: Builder, x: Value, y: Value, *, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1
) -> Value:
    result = matmul(build, x, y, transpose_x and rank_of(x) > 1, transpose_y and rank_of(y) > 1)
    return result if alpha == 1 else build.op("Mul", result, like(result, alpha))


@op("mul/", "X Y")
def _flattening_matmul(
    build: Builder, x: Value, y: Value, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1
) -> Value:
    rows, columns = shape_of(x)[:x_num_col_dims], shape_of(y)[y_num_col_dims:]
    depth = product(y.shape[:y_num_col_dims])
    left = x if x.rank == x_num_col_dims + 1 else build.reshape(x, (*rows, depth))
    return build.reshape(build.op("MatMul", left, build.reshape(y, (depth, product(columns)))), rows + columns)


@op("fc/", "Input W Bias")
def _fully_connected(
    build: Builder,
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    in_num_col_dims: int = 1,
    activation_type: str = "",
    padding_weights: bool = False,
) -> Value:
    if padding_weights or activation_type not in ("", "relu"):
        raise UnknownError("its weights are padded, or its activation is not relu")
    y = _flattening_matmul(build, x, weights, x_num_col_dims=in_num_col_dims)
    y = build.op("Add", y, bias) if bias else y
    return build.op("Relu", y) if activation_type else y


@op("dot", "X Y")
def _dot(build: Builder, x: Value, y: Value) -> Value:
    return reduce(build, "ReduceSum", build.op("Mul", x, y), [-1])


@op("addmm", "Input X Y", alpha="Alpha", beta="Beta")
def _addmm(build: Builder, base: Value, x: Value, y: Value, *, alpha: float = 1, beta: float = 1) -> Value:
    return build.op("Gemm", x, y, base, alpha=float(alpha), beta=float(beta))


@op("einsum", "Operands*")
def _einsum(build: Builder, operands: list[Value], *, equation: str) -> Value:
    return build.op("Einsum", *operands, equation=equation)
