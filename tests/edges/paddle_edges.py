"""The operators that are recorded under Paddle 2 and 3, by label."""

from functools import partial

import numpy as np
import paddle.nn.functional as F
from specs import raw

import paddle as p


def each(module, names, *inputs, label="{}", **attrs):
    return {label.format(name): partial(getattr(module, name), *inputs, **attrs) for name in names.split()}


def unary(x, dtype):
    names = """abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh erf exp expm1 floor isfinite isinf isnan
        log log10 log1p log2 logical_not logit reciprocal round rsqrt sign sin sinh sqrt square stanh tan tanh trunc"""
    activations = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish relu relu6 selu
        sigmoid silu softplus softshrink softsign swish tanhshrink thresholded_relu"""

    def held():  # a float that an integer type cannot hold has no defined cast
        return p.where(x.abs() < 128, x, p.zeros_like(x)) if "float" in dtype else x

    def increment():  # Paddle 3 drops the op that works in place when it saves
        return (p.increment if p.__version__ < "3" else p._C_ops.increment)(p.assign(x[:1]).reshape([1]), 2)

    return {
        **each(p, names, x),
        **each(F, activations, x),
        **{f"cast {to}": partial(p.cast, x, to) for to in ("bool", "float16", "float32", "float64")},
        **{f"cast {to}": lambda to=to: held().cast(to) for to in ("int8", "int32", "int64")},
        **{f"pow {power}": partial(p.pow, x, power) for power in (2, 3, 0.5)},
        "clip": lambda: p.clip(x, 0, 3),
        "clip below": lambda: p.clip(x, min=1),
        "gelu by tanh": lambda: F.gelu(x, True),
        "increment": increment,
        "log of sigmoid": lambda: F.sigmoid(x).log(),
        "logit within": lambda: p.logit(x, 0.1),
        "prelu": lambda: F.prelu(x.unsqueeze(1), p.full([1], 0.25, dtype)),
        "scale": lambda: p.scale(x, 2, 3),
        "scale without bias": lambda: p.scale(x, 2.5),
        "softplus steep": lambda: F.softplus(x, 2, 3),
    }


def binary(x, y, divisor, exponent, dtype):
    names = """add atan2 bitwise_and bitwise_or bitwise_xor equal equal_all fmax fmin greater_equal greater_than isclose
        less_equal less_than logical_and logical_or logical_xor maximum minimum multiply not_equal subtract"""
    return {
        **each(p, names, x, y),
        **each(p, "divide floor_divide remainder", x, divisor),
        **each(p, "pow", x, exponent),
        **each(p, "add_n", [x, y]),
        **each(p, "isclose", x, y, label="{} with NaN", equal_nan=True),
        **each(p, "lerp", x, y, 0.25),
        **each(p, "lerp", x, y, 0.75, label="{} far"),
        "masked_fill": lambda: p.masked_fill(x, y.cast("bool"), 1),
        "swiglu": lambda: p.incubate.nn.functional.swiglu(x, y),
        "where": lambda: p.where(y.cast("bool"), x, y),
    }


def rows(x, dtype):
    reductions = "all amax amin any argmax argmin logsumexp max mean min prod sum"

    def of_columns(name):
        return getattr(p, name)(x.transpose([1, 0]), 0)

    def squared_norm():
        return p.nn.clip._squared_l2_norm(x).reshape([1])

    old = {
        "mean of all": lambda: raw("mean", {"X": x}, dtype=dtype),
        "top_k": lambda: raw("top_k", {"X": x}, ("Out", "Indices"), dtype, k=2),
        "norm": lambda: raw("norm", {"X": x}, ("Out", "Norm"), dtype, axis=1, epsilon=1e-10),
        "frobenius_norm": lambda: p.norm(x.unsqueeze(1), "fro", [1, 2]),
    }
    new = {
        "norm": lambda: p._C_ops.norm(x, 1, 1e-10, False)[0],
        "frobenius_norm": lambda: p._C_ops.frobenius_norm(x, [1], False, False),
    }
    return {
        **each(p, f"{reductions} argsort cumsum sort", x, axis=1),
        **each(p, "argsort sort", x, axis=1, descending=True, label="{} descending"),
        **each(p, "topk", x, 2),
        **each(p, "topk", x, 2, largest=False, label="{} smallest"),
        **each(F, "log_softmax softmax", x),
        **{f"{name} of columns": partial(of_columns, name) for name in reductions.split()},
        **{f"p_norm {order}": partial(p.norm, x, order, 1) for order in (0, 1, 2, 3, np.inf, -np.inf)},
        "squared_l2_norm": squared_norm,
        "maxout": lambda: F.maxout(x[:, :4].reshape([-1, 4, 1, 1]), 4).reshape([-1]),
        "cross_entropy": lambda: F.softmax_with_cross_entropy(x, p.zeros_like(x[:, :1], "int64")),
        **(old if p.__version__ < "3" else new),
        **({} if p.__version__ < "3" else each(p, "argsort", x, 1, True, True, label="{} descending and stable")),
    }
