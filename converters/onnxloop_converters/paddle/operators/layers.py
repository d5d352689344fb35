"""Normalization, activations over channels, dropout and losses."""

from collections.abc import Sequence

import numpy as np

from onnxloop.graph.ir import Value, constant
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import UnknownError, wrap_axis
from onnxloop_converters.paddle.operators.creation import noise
from onnxloop_converters.paddle.operators.layout import split_axis
from onnxloop_converters.paddle.operators.signature import number, op
from onnxloop_converters.toolkit import layers
from onnxloop_converters.toolkit.formulas import Term
from onnxloop_converters.toolkit.layers import along
from onnxloop_converters.toolkit.reductions import reduction
from onnxloop_converters.toolkit.tensors import as_int64, like, rank_of, reduce, shape_of


def channel_axis(x: Value, data_format: str) -> int:
    return rank_of(x) - 1 if data_format.endswith("C") and data_format != "NC" else 1


def _standardized(build: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    centred = Term(build, x) - Term(build, reduce(build, "ReduceMean", x, axes, True))
    variance = Term(build, reduce(build, "ReduceMean", (centred * centred).value, axes, True))
    return (centred / (variance + epsilon)("Sqrt")).value


def _affine(build: Builder, x: Value, scale: Value | None, bias: Value | None, axis: int) -> Value:
    for kind, vector in (("Mul", scale), ("Add", bias)):
        x = build.op(kind, x, along(build, build.cast(vector, x.dtype), x, axis)) if vector else x
    return x


@op("affine_channel/", "X Scale Bias")
def _affine_channel(build: Builder, x: Value, scale: Value, bias: Value, *, data_format: str = "NCHW") -> Value:
    return _affine(build, x, scale, bias, channel_axis(x, data_format))


@op("batch_norm", "X Mean Variance Scale Bias", "Y")
def _batch_norm(
    build: Builder,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None,
    bias: Value | None,
    *,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    is_test: bool = False,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> Value:
    axis = channel_axis(x, data_format)
    if not use_global_stats and (trainable_statistics or not is_test):  # the batch's own statistics
        others = [other for other in range(rank_of(x)) if other != axis]
        return _affine(build, _standardized(build, x, others, epsilon), scale, bias, axis)
    scale, bias = scale or build.full(mean.shape, 1, mean.dtype), bias or build.full(mean.shape, 0, mean.dtype)
    return layers.batch_norm(build, x, [scale, bias, mean, variance], epsilon, axis)


@op("layer_norm", "X Scale Bias", "Y")
def _layer_norm(
    build: Builder,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Value:
    shape = shape_of(x)[begin_norm_axis:]
    factors = [scale or build.full(shape, 1, x.dtype), *([bias] if bias else [])]
    shaped = (build.reshape(build.cast(factor, x.dtype), shape) for factor in factors)
    return build.op("LayerNormalization", x, *shaped, axis=begin_norm_axis, epsilon=float(epsilon))


@op("instance_norm", "X Scale Bias", "Y")
def _instance_norm(
    build: Builder, x: Value, scale: Value | None, bias: Value | None, *, epsilon: float = 1e-5
) -> Value:
    return _affine(build, _standardized(build, x, range(2, rank_of(x)), epsilon), scale, bias, 1)


@op("group_norm", "X Scale Bias", "Y")
def _group_norm(
    build: Builder,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
) -> Value:
    axis = channel_axis(x, data_format)
    grouped = split_axis(build, x, axis, groups, -1)
    others = [other for other in range(1, grouped.rank) if other != axis]
    return _affine(build, build.reshape(_standardized(build, grouped, others, epsilon), x.shape), scale, bias, axis)


@op("prelu", "X Alpha")
def _prelu(build: Builder, x: Value, alpha: Value, *, mode: str = "all", data_format: str = "NCHW") -> Value:
    if mode == "element":
        return build.op("PRelu", x, build.reshape(alpha, shape_of(x)[1:]))
    slopes = build.op("Reshape", alpha, constant([-1] if mode == "channel" else []))
    return build.op("PRelu", x, along(build, slopes, x, channel_axis(x, data_format)) if mode == "channel" else slopes)


@op("maxout")
def _maxout(build: Builder, x: Value, *, groups: int, axis: int = 1) -> Value:
    axis = wrap_axis(axis, rank_of(x))
    largest = reduction(build, "ReduceMax", split_axis(build, x, axis, -1, groups), [axis + 1])
    return build.op("Max", largest, like(x, np.finfo(np.float32).min))


@op("/swiglu", "x y")
def _swiglu(build: Builder, x: Value, y: Value | None) -> Value:
    gate, linear = (x, y) if y else build.node("Split", [x], 2, axis=-1, num_outputs=2)
    return build.op("Mul", layers.silu(build, gate), linear)


@op("dropout", "X Seed dropout_prob|p", mode="dropout_implementation")
def _dropout(
    build: Builder,
    x: Value,
    seed: Value | None,
    rate: Value,
    *,
    is_test: bool = False,
    mode: str = "downgrade_in_infer",
) -> Value:
    dropped, upscales = Term(build, number(build, rate, x.dtype)), mode == "upscale_in_train"
    if dropped.value.array == 0 or (is_test and upscales):
        return x
    if is_test:
        return (Term(build, x) * (1 - dropped)).value
    kept = Term(build, x) / (1 - dropped) if upscales else Term(build, x)
    return kept.like(0).where(noise(build, "Uniform", shape_of(x), x.dtype) < dropped, kept).value


def _of_class(build: Builder, x: Value, label: Value, axis: int, ignored: int, neutral: float) -> Value:
    """The element of each row that its label picks, or `neutral` where the label is the ignored one."""
    classes = as_int64(build, label if rank_of(label) == rank_of(x) else build.unsqueeze(label, [axis]))
    skipped = build.op("Equal", classes, constant(ignored))
    picked = build.op("GatherElements", x, build.op("Where", skipped, constant(0), classes), axis=axis)
    return build.op("Where", skipped, like(x, neutral), picked)


def _soft_loss(build: Builder, logarithms: Value, label: Value, axis: int) -> Value:
    return build.op("Neg", reduce(build, "ReduceSum", build.op("Mul", logarithms, label), [axis], True))


@op("softmax_with_cross_entropy/cross_entropy_with_softmax", "Logits Label", "Softmax Loss")
def _softmax_loss(
    build: Builder,
    x: Value,
    label: Value,
    *,
    axis: int = -1,
    soft_label: bool = False,
    ignore_index: int = -100,
    use_softmax: bool = True,
) -> tuple[Value, Value]:
    logarithms = build.op("LogSoftmax", x, axis=axis) if use_softmax else build.op("Log", x)
    if soft_label:
        return build.op("Exp", logarithms), _soft_loss(build, logarithms, label, axis)
    return build.op("Exp", logarithms), build.op("Neg", _of_class(build, logarithms, label, axis, ignore_index, 0))


@op("cross_entropy/ cross_entropy2/", "X Label", "Y")
def _cross_entropy(
    build: Builder, x: Value, label: Value, *, soft_label: bool = False, ignore_index: int = -100
) -> Value:
    if soft_label:
        return _soft_loss(build, build.op("Log", x), label, -1)
    return build.op("Neg", build.op("Log", _of_class(build, x, label, -1, ignore_index, 1)))


@op("sigmoid_cross_entropy_with_logits/", "X Label pos_weight")
def _logistic_loss(
    build: Builder, x: Value, label: Value, weight: Value | None, *, ignore_index: int = -100, normalize: bool = False
) -> Value:
    if weight or normalize:
        raise UnknownError("it is weighted or normalized")
    logit, target = Term(build, x), Term(build, label)
    loss = logit("Softplus") - logit * target
    return loss.like(0).where(target("Equal", ignore_index), loss).value
