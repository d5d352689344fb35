"""The operators that are recorded under Paddle 1, by label."""

from functools import partial

from paddle.fluid import layers


def each(names, *inputs, label="{}", **attrs):
    """A label is the name that Paddle 2 has for the operator, where that follows a slash."""
    pairs = [(name.split("/")[0], name.split("/")[-1]) for name in names.split()]
    return {label.format(new): partial(getattr(layers, old), *inputs, **attrs) for old, new in pairs}


def unary(x, dtype):
    names = """abs acos asin atan brelu/hardtanh ceil cos elu erf exp floor gelu hard_shrink/hardshrink
        hard_sigmoid/hardsigmoid hard_swish/hardswish leaky_relu log logical_not logsigmoid/log_sigmoid reciprocal relu
        relu6 round rsqrt selu sigmoid sign sin softplus softshrink softsign sqrt square stanh swish tanh
        tanh_shrink/tanhshrink thresholded_relu"""
    return {
        **each(names, x),
        **each("pow", x, 3.0, label="{} 3"),
        **each("clip", x, 0.0, 3.0),
        **each("scale", x, 2.0, 3.0),
    }


def binary(x, y, divisor, exponent, dtype):
    names = """elementwise_add/add elementwise_max/maximum elementwise_min/minimum elementwise_mul/multiply
        elementwise_sub/subtract equal greater_equal greater_than less_equal less_than logical_and logical_or
        logical_xor not_equal"""
    return {
        **each(names, x, y),
        **each("elementwise_div/divide elementwise_floordiv/floor_divide elementwise_mod/remainder", x, divisor),
        **each("elementwise_pow/pow", x, exponent),
        **each("sum/add_n", [x, y]),
        **each("sigmoid_cross_entropy_with_logits", x, y),
    }


def rows(x, dtype):
    names = """argmax argmin argsort/sort cumsum reduce_all/all reduce_any/any reduce_max/max reduce_mean/mean
        reduce_min/min reduce_prod/prod reduce_sum/sum"""
    return {
        **each(names, x, 1),
        **each("argsort/sort", x, 1, True, label="{} descending"),
        **each("softmax", x),
        "cross_entropy": lambda: layers.softmax_with_cross_entropy(
            x, layers.argmin(layers.unsqueeze(layers.zeros_like(x), 1), 2)
        ),
        **each("topk/top_k", x, 2),
    }
