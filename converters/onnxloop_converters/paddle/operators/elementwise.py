"""Ops that work on each element alone."""

import functools
import math
from collections.abc import Callable

import numpy as np

from onnxloop.graph.ir import Constant, Value
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import UnknownError
from onnxloop_converters.blocks import formulas, layers
from onnxloop_converters.blocks.formulas import Term
from onnxloop_converters.blocks.tensors import floor_div, floor_mod, like, rank_of
from onnxloop_converters.paddle.operators.signature import DType, converted, dtype_of, number, op

Binary = Callable[[Builder, Value, Value], Value]


def _unary(names: str, formula: Callable[..., Term], **other_names: str) -> None:
    """`formula` takes a Term, and attributes as keyword-only parameters."""

    @functools.wraps(formula)
    def translate(build: Builder, x: Value, **attrs: float) -> Value:
        return formula(Term(build, x), **attrs).value

    op(names, "X", "Out", **other_names)(translate)


def _node(x: Term, kind: str, **attrs: float) -> Term:
    return Term(x.build, x.build.op(kind, x.value, **{name: float(value) for name, value in attrs.items()}))


def _softplus(x: Term, *, beta: float = 1, threshold: float = 20) -> Term:
    scaled = x if beta == 1 else x * beta
    smooth = scaled("Softplus") if beta == 1 else scaled("Softplus") / beta
    return smooth if threshold >= 20 and x.value.dtype == np.float32 else x.where(scaled > threshold, smooth)


def _hard_swish(x: Term, *, threshold: float = 6, scale: float = 6, offset: float = 3) -> Term:
    if (threshold, scale, offset) == (6, 6, 3):
        return x * _node(x, "HardSigmoid", alpha=1 / 6, beta=0.5)
    return x * (x + offset)("Clip", 0, threshold) / scale


def _logit(x: Term, *, eps: float = 0) -> Term:
    inside = x("Clip", eps, 1 - eps) if eps else x
    return (inside / (1 - inside))("Log")


def _trunc(x: Term) -> Term:
    return x("Ceil").where(x < 0, x("Floor")) if x.value.dtype.kind == "f" else x


def round_away(x: Term) -> Term:
    whole = _trunc(x)
    return whole.where((x - whole)("Abs") < 0.5, whole + x("Sign"))


def _round_even(x: Term, *, decimals: int = 0) -> Term:
    return (x * 10.0**decimals)("Round") / 10.0**decimals if decimals else x("Round")


def _plain(kind: str) -> Callable[[Term], Term]:
    return lambda x: x(kind)


_SAME_IN_ONNX = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Reciprocal Relu Sigmoid Sign Sin
    Sinh Softsign Sqrt Tan Tanh"""
for _kind in _SAME_IN_ONNX.split():
    _unary(_kind.lower(), _plain(_kind))
_unary("isnan_v2/isnan", _plain("IsNaN"))
_unary("isinf_v2/isinf", _plain("IsInf"))
_unary("isfinite_v2/isfinite", lambda x: x("IsNaN")("Or", x("IsInf"))("Not"))
_unary("logical_not", lambda x: Term(x.build, x.build.cast(x.value, bool))("Not"))
_unary("bitwise_not", lambda x: x("Not" if x.value.dtype == bool else "BitwiseNot"))
_unary("expm1", formulas.expm1)
_unary("log1p", formulas.log1p)
_unary("log2", lambda x: x("Log") / math.log(2))
_unary("log10", lambda x: x("Log") / math.log(10))
_unary("rsqrt", lambda x: x("Sqrt")("Reciprocal"))
_unary("square", lambda x: x * x)
_unary("trunc", _trunc)
_unary("round/", round_away)
_unary("/round", _round_even)
_unary("logit", _logit)
_unary("increment", lambda x, *, step=1: x + step, step="value")

_unary("brelu/hardtanh", lambda x, *, t_min=0, t_max=24: x("Clip", t_min, t_max))
_unary("celu", lambda x, *, alpha=1: (formulas.expm1(x / alpha) * alpha).where(x < 0, x))
_unary("elu", lambda x, *, alpha=1: _node(x, "Elu", alpha=alpha))
_unary("gelu", lambda x, *, approximate=False: Term(x.build, layers.gelu(x.build, x.value, approximate)))
_unary("hard_shrink/hardshrink", lambda x, *, threshold=0.5: x.where(x("Abs") > threshold, 0))
_unary(
    "hard_sigmoid/hardsigmoid", lambda x, *, slope=0.2, offset=0.5: _node(x, "HardSigmoid", alpha=slope, beta=offset)
)
_unary("hard_swish/hardswish", _hard_swish)
_unary("leaky_relu", lambda x, *, alpha=0.02: _node(x, "LeakyRelu", alpha=alpha), alpha="negative_slope")
_unary("logsigmoid", lambda x: -((-x)("Softplus")))
_unary("mish", lambda x: x * x("Softplus")("Tanh"))
_unary("relu6", lambda x, *, threshold=6: x("Clip", 0, threshold))
_unary("selu", lambda x, *, scale, alpha: _node(x, "Selu", gamma=scale, alpha=alpha))
_unary("silu swish", lambda x, *, beta=1: x * (x if beta == 1 else x * beta)("Sigmoid"))
_unary("softplus", _softplus)
_unary("softshrink", lambda x, *, threshold=0.5: x - x("Clip", -threshold, threshold), threshold="lambda")
_unary("stanh", lambda x, *, scale_a=0.67, scale_b=1.7159: (x * scale_a)("Tanh") * scale_b)
_unary("tanh_shrink", lambda x: x - x("Tanh"))
_unary("thresholded_relu", lambda x, *, threshold=1, value=0: x.where(x > threshold, value))


def _binary(names: str, combine: str | Binary) -> None:
    @op(names, "X|X1 Y|X2")
    def translate(build: Builder, x: Value, y: Value, *, axis: int = -1) -> Value:
        x, y = _aligned(build, x, y, axis)
        return build.op(combine, x, y) if isinstance(combine, str) else combine(build, x, y)


def _aligned(build: Builder, x: Value, y: Value, axis: int) -> tuple[Value, Value]:
    if axis != -1:  # the operand of lower rank starts at this axis
        rank = max(rank_of(x), rank_of(y))
        if not 0 <= axis <= rank:
            raise UnknownError(f"axis {axis} is out of range")
        x, y = (_with_trailing_axes(build, z, rank - axis - z.rank) for z in (x, y))
    dtype = max(x.dtype, y.dtype, key=lambda dtype: (dtype.kind == "f", dtype.itemsize))
    return converted(build, x, dtype), converted(build, y, dtype)


def _with_trailing_axes(build: Builder, x: Value, count: int) -> Value:
    if x.array is not None and count > 0:
        return Constant(x.array.reshape(x.shape + (1,) * count), x.name)
    return build.unsqueeze(x, range(x.rank, x.rank + count))


def _logical(kind: str) -> Binary:
    return lambda build, x, y: build.op(kind, build.cast(x, bool), build.cast(y, bool))


def _bitwise(kind: str) -> Binary:
    return lambda build, x, y: build.op(kind if x.dtype == bool else f"Bitwise{kind}", x, y)


def _skipping_nan(kind: str) -> Binary:
    def combine(build: Builder, a: Value, b: Value) -> Value:
        x, y = Term(build, a), Term(build, b)
        return (x(kind, y) if a.dtype.kind != "f" else y.where(x("IsNaN"), x.where(y("IsNaN"), x(kind, y)))).value

    return combine


def _atan2(build: Builder, a: Value, b: Value) -> Value:
    y, x = Term(build, a), Term(build, b)
    angle = y.where(y("Equal", 0), (y / x)("Atan"))
    return (angle + y.like(-math.pi).where(y < 0, math.pi)).where(x < 0, angle).value


@op("elementwise_mod/remainder", "X Y")
def _remainder(build: Builder, x: Value, y: Value, *, axis: int = -1, version: int = 0) -> Value:
    """Before version 2, it has the sign of `x`."""
    x, y = _aligned(build, x, y, axis)
    return build.op("Mod", x, y, fmod=1) if 0 < version < 2_000_000 else floor_mod(build, x, y)


@op("elementwise_floordiv/floor_divide", "X Y")
def _floor_divide(build: Builder, x: Value, y: Value, *, axis: int = -1, version: int = 0) -> Value:
    """Before version 2.6, it rounds towards zero."""
    x, y = _aligned(build, x, y, axis)
    return _trunc(Term(build, build.op("Div", x, y))).value if 0 < version < 2_006_000 else floor_div(build, x, y)


_binary("elementwise_add/add", "Add")
_binary("elementwise_sub/subtract", "Sub")
_binary("elementwise_mul/multiply", "Mul")
_binary("elementwise_div/divide", "Div")
_binary("elementwise_max/maximum", "Max")
_binary("elementwise_min/minimum", "Min")
_binary("elementwise_pow", "Pow")
_binary("elementwise_fmax/fmax", _skipping_nan("Max"))
_binary("elementwise_fmin/fmin", _skipping_nan("Min"))
_binary("atan2", _atan2)
_binary("equal", "Equal")
_binary("not_equal", lambda build, x, y: build.op("Not", build.op("Equal", x, y)))
_binary("less_than", "Less")
_binary("less_equal", "LessOrEqual")
_binary("greater_than", "Greater")
_binary("greater_equal", "GreaterOrEqual")
for _kind in ("And", "Or", "Xor"):
    _binary(f"logical_{_kind.lower()}", _logical(_kind))
    _binary(f"bitwise_{_kind.lower()}", _bitwise(_kind))


@op("assign share_data rnn_memory_helper/ print/ /assign_out", "X|In")
def _same(build: Builder, x: Value) -> Value:
    return x


@op("cast")
def _cast(build: Builder, x: Value, *, dtype: DType) -> Value:
    return converted(build, x, dtype_of(dtype)) if isinstance(x, Value) else x


@op("scale", "X ScaleTensor|scale")
def _scale(build: Builder, x: Value, scale: Value, *, bias: float = 0, bias_after_scale: bool = True) -> Value:
    factor = number(build, scale, x.dtype)
    steps = [("Mul", factor, 1), ("Add", converted(build, Constant(np.array(bias)), x.dtype), 0)]
    for kind, operand, neutral in steps if bias_after_scale else steps[::-1]:
        x = x if operand.array == neutral else build.op(kind, x, operand)
    return x


@op("pow", "X FactorTensor|factor|y")
def _pow(build: Builder, x: Value, exponent: Value) -> Value:
    return build.op("Pow", x, number(build, exponent, x.dtype))


@op("clip", "X Min|min Max|max")
def _clip(build: Builder, x: Value, low: Value, high: Value) -> Value:
    def bound(limit: Value) -> Value:
        if limit.array is not None and x.dtype.kind in "iu":  # an absent bound is the largest float
            limits = np.iinfo(x.dtype)
            return like(x, min(max(limit.array.item(), limits.min), limits.max))
        return number(build, limit, x.dtype)

    return build.op("Clip", x, bound(low), bound(high))


@op("sum/add_n", "X*")
def _add_all(build: Builder, parts: list[Value]) -> Value:
    return functools.reduce(functools.partial(build.op, "Add"), parts)


@op("where", "Condition X Y")
def _where(build: Builder, condition: Value, x: Value, y: Value) -> Value:
    return build.op("Where", condition, x, y)


@op("/masked_fill", "x mask value")
def _masked_fill(build: Builder, x: Value, mask: Value, value: Value) -> Value:
    return build.op("Where", build.cast(mask, bool), converted(build, value, x.dtype), x)


@op("lerp", "X Y Weight")
def _lerp(build: Builder, x: Value, y: Value, weight: Value) -> Value:
    return build.op("Add", x, build.op("Mul", weight, build.op("Sub", y, x)))


@op("isclose", "Input Other Rtol|rtol Atol|atol")
def _isclose(build: Builder, a: Value, b: Value, rtol: Value, atol: Value, *, equal_nan: bool = False) -> Value:
    x, y, relative, absolute = (
        Term(build, z) for z in (a, b, number(build, rtol, a.dtype), number(build, atol, a.dtype))
    )
    close = x("Equal", y)("Or", (x - y)("Abs")("LessOrEqual", y("Abs") * relative + absolute))
    return (close("Or", x("IsNaN")("And", y("IsNaN"))) if equal_nan else close).value
