"""Ops that work on each element alone."""

import functools
import math
from collections.abc import Callable

import numpy as np

from onnxloop.graph.ir import Constant, Value
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import UnknownError
from onnxloop_converters.paddle.operators.signature import DType, converted, dtype_of, number, op
from onnxloop_converters.toolkit import formulas, layers
from onnxloop_converters.toolkit.formulas import Term, truncated
from onnxloop_converters.toolkit.tensors import floor_div, floor_mod, like, rank_of

Binary = Callable[[Builder, Value, Value], Value]


def _unary(names: str, formula: Callable[..., Term], real: bool = True, **other_names: str) -> None:
    """`formula` takes a Term, and attributes as keyword-only parameters. A `real` one makes float32 of integers."""

    @functools.wraps(formula)
    def translate(build: Builder, x: Value, **attrs: float) -> Value:
        return formula(Term(build, build.cast(x, np.float32) if real and x.dtype.kind in "iub" else x), **attrs).value

    op(names, "X", "Out", **other_names)(translate)


_in_own_type = functools.partial(_unary, real=False)


def _node(x: Term, kind: str, **attrs: float) -> Term:
    return Term(x.build, x.build.op(kind, x.value, **{name: float(value) for name, value in attrs.items()}))


def _softplus(x: Term, *, beta: float = 1, threshold: float = 20) -> Term:
    scaled = x if beta == 1 else x * beta
    smooth = scaled("Softplus") if beta == 1 else scaled("Softplus") / beta
    return smooth if threshold >= 20 and x.value.dtype == np.float32 else x.where(scaled > threshold, smooth)


def _hard_swish(x: Term, *, threshold: float = 6, scale: float = 6, offset: float = 3) -> Term:
    if (threshold, scale, offset) == (6, 6, 3) and x.value.dtype != np.float64:  # ONNX's attributes are float32
        return x * _node(x, "HardSigmoid", alpha=1 / 6, beta=0.5)
    return x * (x + offset)("Clip", 0, threshold) / scale


def _leaky_relu(x: Term, *, alpha: float = 0.02) -> Term:
    return (x * alpha).where(x < 0, x) if x.value.dtype == np.float64 else _node(x, "LeakyRelu", alpha=alpha)


def _logit(x: Term, *, eps: float = 0) -> Term:
    inside = x("Clip", eps, 1 - eps) if eps else x
    return (inside / (1 - inside))("Log")


def round_away(x: Term) -> Term:
    whole = truncated(x)
    return (whole + x("Sign")).where((x - whole)("Abs")("GreaterOrEqual", 0.5), whole)


def _round_even(x: Term, *, decimals: int = 0) -> Term:
    return (x * 10.0**decimals)("Round") / 10.0**decimals if decimals else x("Round")


def _soft_shrink(x: Term, *, threshold: float = 0.5) -> Term:
    return (x - threshold).masked(x > threshold) + (x + threshold).masked(x < -threshold)


def _thresholded(x: Term, *, threshold: float = 1, value: float = 0) -> Term:
    return x.masked(x > threshold) + x.like(value).masked(x("LessOrEqual", threshold))


def _plain(kind: str) -> Callable[[Term], Term]:
    return lambda x: x(kind)


_REAL = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Log Reciprocal Sigmoid Sin Sinh Softsign Sqrt Tan Tanh"
for _kind in _REAL.split():
    _unary(_kind.lower(), _plain(_kind))
for _kind in ("Abs", "Ceil", "Floor", "Relu", "Sign"):
    _in_own_type(_kind.lower(), _plain(_kind))
_in_own_type("logical_not", lambda x: x.cast(bool)("Not"))
_in_own_type("bitwise_not", lambda x: x("Not" if x.value.dtype == bool else "BitwiseNot"))
_in_own_type("square", lambda x: x * x)
_in_own_type("trunc", truncated)
_in_own_type("round/", round_away)
_in_own_type("/round", _round_even)
_in_own_type("increment", lambda x, *, step=1: x + step, step="value")
_unary("isnan_v2/isnan", _plain("IsNaN"))
_unary("isinf_v2/isinf", _plain("IsInf"))
_unary("isfinite_v2/isfinite", lambda x: x("IsNaN")("Or", x("IsInf"))("Not"))
_unary("expm1", formulas.expm1)
_unary("log1p", formulas.log1p)
_unary("log2", lambda x: x("Log") / math.log(2))
_unary("log10", lambda x: x("Log") / math.log(10))
_unary("rsqrt", lambda x: x("Sqrt")("Reciprocal"))
_unary("logit", _logit)

_unary("brelu/hardtanh", lambda x, *, t_min=0, t_max=24: x("Clip", t_min, t_max))
_unary("celu", lambda x, *, alpha=1: (formulas.expm1(x / alpha) * alpha).where(x < 0, x))
_unary("elu", lambda x, *, alpha=1: _node(x, "Elu", alpha=alpha))
_unary("gelu", lambda x, *, approximate=False: Term(x.build, layers.gelu(x.build, x.value, approximate)))
_unary("hard_shrink/", lambda x, *, threshold=0.5: x.masked(x("Abs") > threshold))
_unary("/hardshrink", lambda x, *, threshold=0.5: x.masked(x("Abs")("GreaterOrEqual", threshold)))
_unary(
    "hard_sigmoid/hardsigmoid", lambda x, *, slope=0.2, offset=0.5: _node(x, "HardSigmoid", alpha=slope, beta=offset)
)
_unary("hard_swish/hardswish", _hard_swish)
_unary("leaky_relu", _leaky_relu, alpha="negative_slope")
_unary("logsigmoid", lambda x: -((-x)("Softplus")))
_unary("mish", lambda x: x * x("Softplus")("Tanh"))
_unary("relu6", lambda x, *, threshold=6: x("Clip", 0, threshold))
_unary("selu", lambda x, *, scale, alpha: _node(x, "Selu", gamma=scale, alpha=alpha))
_unary("silu swish", lambda x, *, beta=1: x * (x if beta == 1 else x * beta)("Sigmoid"))
_unary("softplus", _softplus)
_unary("softshrink", _soft_shrink, threshold="lambda")
_unary("stanh", lambda x, *, scale_a=0.67, scale_b=1.7159: (x * scale_a)("Tanh") * scale_b)
_unary("tanh_shrink", lambda x: x - x("Tanh"))
_unary("thresholded_relu/", lambda x, *, threshold=1: x.masked(x > threshold))
_unary("/thresholded_relu", _thresholded)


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
    if a.dtype.kind != "f":
        return build.cast(_atan2(build, build.cast(a, np.float32), build.cast(b, np.float32)), np.float64)
    return formulas.atan2(Term(build, a), Term(build, b)).value


@op("equal", "X Y")
def equal(build: Builder, a: Value, b: Value, *, axis: int = -1, version: int = 0) -> Value:
    """Floats are equal within 1e-8. Before version 2, no infinity is."""
    a, b = _aligned(build, a, b, axis)
    x, y = Term(build, a), Term(build, b)
    coarse = a.dtype == np.float32 and any(
        z.array is not None and ((abs(z.array) >= 0.25) & np.isfinite(z.array)).all() for z in (a, b)
    )
    if a.dtype not in (np.float32, np.float64) or coarse:  # no two values are that close
        return x("Equal", y).value
    close = (x - y)("Abs") < 1e-8
    return (close if 0 < version < 2_000_000 else close("Or", x("Equal", y))).value


@op("not_equal", "X Y")
def _not_equal(build: Builder, x: Value, y: Value, *, axis: int = -1, version: int = 0) -> Value:
    return build.op("Not", equal(build, x, y, axis=axis, version=version))


@op("elementwise_mod/remainder", "X Y")
def _remainder(build: Builder, x: Value, y: Value, *, axis: int = -1, version: int = 0) -> Value:
    """Before version 2, that of integers has the sign of `x`."""
    x, y = _aligned(build, x, y, axis)
    if not 0 < version < 2_000_000:
        return floor_mod(build, x, y)
    rest = build.op("Mod", x, y, fmod=1)
    return build.op("Mod", build.op("Add", rest, y), y, fmod=1) if x.dtype.kind == "f" else rest


@op("elementwise_floordiv/floor_divide", "X Y")
def _floor_divide(build: Builder, x: Value, y: Value, *, axis: int = -1, version: int = 0) -> Value:
    """Before version 2.6, it rounds towards zero."""
    x, y = _aligned(build, x, y, axis)
    if 0 < version < 2_006_000:
        return truncated(Term(build, build.op("Div", x, y))).value
    return _floor_of_quotient(Term(build, x), Term(build, y)).value if x.dtype.kind == "f" else floor_div(build, x, y)


def _floor_of_quotient(x: Term, y: Term) -> Term:
    """Of the exact quotient, as in Python: 1.0 // 0.1 is 9."""
    rest, quotient = Term(x.build, x.build.op("Mod", x.value, y.value, fmod=1)), x / y
    whole = ((x - rest) / y)("Round") - (rest("Sign") * y("Sign") < 0).cast(x.value.dtype)
    return quotient.where(y("Equal", 0), whole.where(whole("Abs") > 0, quotient * 0))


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


@op("exp")
def _exp(build: Builder, x: Value, *, version: int = 0) -> Value:
    """Paddle 1 keeps integers in their type."""
    if x.dtype.kind == "f":
        return build.op("Exp", x)
    if 0 < version < 2_000_000:
        return build.cast(build.op("Exp", build.cast(x, np.float64)), x.dtype)
    return build.op("Exp", build.cast(x, np.float32))


@op("pow", "X FactorTensor|factor|y")
def _pow(build: Builder, x: Value, exponent: Value) -> Value:
    return formulas.power(Term(build, x), Term(build, number(build, exponent, x.dtype))).value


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
