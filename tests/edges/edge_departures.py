"""Where a converted model does not give the recorded value. docs/tensorflow.md and docs/paddle.md give the reasons.

Names are labels less their variant, such as "max" for "max of columns". TensorFlow's start with a capital.
"""

import numpy as np

# A zero may have the other sign: in a tie with another zero, in a sum of zeros, and through ONNX Runtime's Where.
_EITHER_ZERO = """BiasAddGrad ClipByValue Cumsum Max Maximum Mean Min Minimum Relu Select SelectV2 Selu Sum add_n amax
    amin cumsum elu fmax fmin max maxout mean min relu scale selu sort sum topk where"""
# The framework's own result near zero is rounding noise.
_NOISY_TAILS = "Selu celu gelu log_sigmoid mish selu softplus tanhshrink"
_NOISY_LOGS = ("Log of Erfc", "Log of Sigmoid", "log of sigmoid")  # of numbers close to 1
_LARGEST_FIRST = {"TopKV2": True, "top_k": True, "topk": True, "argsort": False, "sort": False}


def leeway(label, dtype):
    """The keywords of `agrees`."""
    name = label.split()[0]
    noisy = name in _NOISY_TAILS.split() or label in _NOISY_LOGS or (name, dtype) == ("LogSoftmax", np.float16)
    margin = (20 if name == "mish" else 4) * float(np.finfo(dtype).eps) if noisy else 0.0
    return {"margin": margin, "signed": not noisy and name not in _EITHER_ZERO.split()}


def pinned(label, feed, recorded):
    """`recorded`, but with one rule where the framework has several, or ONNX Runtime has no way to follow it."""
    name, x = label.split()[0], feed["x"]
    nan = x != x
    if name in _LARGEST_FIRST:
        return _ranked(label, x, recorded)
    if name in ("max", "min", "amax", "amin") or label in ("p_norm inf", "p_norm -inf"):
        return np.where(nan.any(1), np.nan, recorded) if nan.any() else recorded
    if name == "maxout":
        return np.where(nan[:, :4].any(1), np.nan, recorded)
    if name in ("Softmax", "cross_entropy", "softmax"):
        return np.where((nan | (x == np.inf)).any(1, keepdims=True), np.nan, recorded)
    if name in ("maximum", "minimum", "relu", "sign") and nan.any():
        return np.where(nan, np.nan, recorded)
    if name in ("log_sigmoid", "softplus"):
        return np.where(np.isinf(x) & np.isnan(recorded), x, recorded)
    if name in ("fmax", "fmin", "trunc") and x.dtype.kind == "i":  # Paddle rounds them to floats
        exact = x if name == "trunc" else getattr(np, name)(x, feed["y"])
        return np.where(abs(exact.astype(float)) > 2**24, exact, recorded)
    return recorded


def _ranked(label, x, recorded):
    """A stable order in which NaN is largest. The framework's values must be the same, but for rows with a NaN."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    falling = "descending" in label or (_LARGEST_FIRST[label.split()[0]] and "smallest" not in label)
    order = np.argsort(-ranks if falling else ranks, axis=1, kind="stable")[:, : recorded.shape[1]]
    values, numbers = np.take_along_axis(x, order, 1), (x == x).all(1)
    positions = label.startswith("argsort") or label.endswith("second")
    np.testing.assert_array_equal(
        (np.take_along_axis(x, recorded, 1) if positions else recorded)[numbers], values[numbers]
    )
    if positions and label.startswith(("TopKV2", "argsort descending and stable")):
        np.testing.assert_array_equal(recorded[numbers], order[numbers])
    return order if positions else values


def compared(label, feed):
    """The rows that have one right answer. The others depend on where an intermediate result is rounded."""
    name, x = label.split()[0], feed["x"]
    if x.dtype == np.float16 and label in _NOISY_LOGS:
        return abs(x) < 3
    if label in _NOISY_LOGS or name in ("silu", "swish"):  # the sigmoid is subnormal
        return ~(x < (-708 if x.dtype == np.float64 else -87))
    if x.dtype == np.float16 and name == "FloorDiv":
        return feed["divisor"] != np.float16(0.1)
    if x.dtype == np.float16 and name in ("Cumsum", "EuclideanNorm", "Prod"):  # ONNX Runtime goes on in float32
        return ~np.isin(x, (1000, -80)).any(1)
    if x.dtype.kind == "f" and name in ("Prod", "prod"):  # in some orders it overflows before it meets the 0
        return ~(x == 1000).any(1)
    return np.ones(len(x), bool)
