"""Programs of tensor operators, for Paddle 2 and 3."""

import numpy as np
import paddle.nn.functional as F
from specs import bools, case, floats, ints, raw

import paddle as p


@case(floats("B", 4, low=-0.9, high=0.9))
def unary(x):
    names = "abs acos asin asinh atan atanh ceil cos cosh erf exp expm1 floor log1p reciprocal sign sin sinh square tan"
    yield from (getattr(p, name)(x) for name in [*names.split(), "tanh", "stanh", "assign"])
    yield from (function(x + 2) for function in (p.acosh, p.log, p.log2, p.log10, p.sqrt, p.rsqrt))
    yield from (function(1 / p.floor(x) * p.ceil(x * 2)) for function in (p.isnan, p.isinf, p.isfinite))
    yield from (
        p.round(x * 3),
        p.round(p.floor(x * 8) / 2),
        p.trunc(x * 5),
        p.logit(x, 0.1),
        p.pow(x, 3),
        (x + 1) ** 0.7,
    )
    yield from (p.expm1(x * 1e-6), p.log1p(x * 1e-6))


@case(floats("B", 4, low=-7, high=7))
def activations(x):
    names = (
        "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish relu relu6 selu sigmoid"
    )
    yield from (getattr(F, name)(x) for name in names.split())
    names = "silu softplus softshrink softsign swish tanhshrink thresholded_relu softmax log_softmax glu"
    yield from (getattr(F, name)(x) for name in names.split())
    yield from (F.gelu(x, True), F.elu(x, 0.3), F.celu(x, 2.0), F.leaky_relu(x, 0.2), F.softplus(x, 2, 3))
    yield from (F.hardsigmoid(x, 0.3, 0.4), F.hardtanh(x, -2, 3), F.softmax(x, 0), F.thresholded_relu(x, 2.0))


@case(floats("B", 3, 4), floats(3, 1), floats())
def arithmetic(x, y, z):
    for function in (p.add, p.subtract, p.multiply, p.divide, p.maximum, p.minimum, p.fmax, p.fmin, p.remainder):
        yield function(x, y)
    yield from (p.pow(x.abs(), y), p.atan2(x, x.flip(1)), p.lerp(x, y, z), p.add_n([x, x, x * x]), y - x)
    yield from (p.scale(x, 2, 3), p.scale(x, 2, 3, bias_after_scale=False), p.scale(x, z), p.clip(x, -1, 0.5))
    yield from (p.clip(x, min=z), p.where(x > y, x, y), p.increment(z * 2, 2.0), p.isclose(x, x.flip(1), atol=0.5))


@case(ints("B", 4, low=-9, high=9), ints(4, low=1, high=5), ints("B", 4, low=-9, high=9, dtype="int32"))
def integers(a, b, c):
    yield from (a // b, a % b, a % -b, a * 3 + 1, a.abs(), p.clip(a, -2, 3), p.maximum(a, b), p.pow(a, 2))
    yield from (p.bitwise_and(a, b), p.bitwise_or(a, b), p.bitwise_xor(a, b), p.bitwise_not(a), p.scale(a, 0.5))
    yield from (a.sum(1), c.sum(), c.max(0), a.min(), p.prod(b), p.cumsum(c, 1), (a > 0).sum(), p.argmax(a, 1))
    yield from (a.astype("float32"), a.astype("bool"), (c * 0.5).astype("int32"), p.logical_and(a, b), p.logical_not(a))


@case(ints("B", 4), ints(4), bools("B", 4), bools("B", 4))
def comparisons(a, b, c, d):
    yield from (a < b, a <= b, a > b, a >= b, a == b, a != b, c == d, p.equal_all(a, a), p.equal_all(a, a * a))
    yield from (p.logical_and(c, d), p.logical_or(c, d), p.logical_xor(c, d), p.logical_not(c), c & d, c | d, c ^ d, ~c)
    yield from (c.all(), c.any(), c.all(1), c.any(0, keepdim=True))


@case(floats("B", 3, 4))
def reductions(x):
    for function in (p.sum, p.mean, p.max, p.min, p.amax, p.amin, p.prod, p.logsumexp):
        yield from (function(x), function(x, [0, -1], keepdim=True), function(x, 1))
    yield from (p.norm(x, 2, 1), p.norm(x, 1, -1, True), p.norm(x, 3, 0), p.norm(x, np.inf, 1), p.norm(x, -np.inf, 1))
    yield from (p.norm(x, 0, 1), p.norm(x), p.norm(x, "fro", [1, 2]), F.normalize(x), p.var(x, 1), p.std(x))
    yield from (p.argmax(x), p.argmax(x, 1, True), p.argmin(x, -1, dtype="int32"), p.cumsum(x), p.cumsum(x, -2))
    yield from (*p.topk(x, 2), *p.topk(x, 2, 1, largest=False), p.argsort(x, 1), p.sort(x, descending=True))


@case(floats("B", 3, 4), floats(4, 5), floats(4))
def products(x, w, v):
    yield from (x @ w, x @ v, v @ w, p.matmul(x, x, True), p.matmul(x, x, False, True), p.matmul(v, w.T, False, True))
    yield from (p.bmm(x, x.transpose([0, 2, 1])), p.dot(v, v), p.dot(w, w), p.mv(w.T, v), F.linear(x, w, w[0]))
    yield from (p.addmm(w[:1], x[0], w, 0.5, 2.0), p.einsum("bij,jk->bki", x, w), p.einsum("...j,j", x, v))


@case(floats("B", "T", 6))
def layout(x):
    batch, steps = p.shape(x)[0], p.shape(x)[1]
    yield from (x.reshape([0, -1]), x.reshape([batch, steps, 2, 3]), x.reshape(p.shape(x).flip(0)), x.flatten(1, 2))
    yield from (x.unsqueeze([0, 2]), x.unsqueeze([-1, -1]), x[:, :1].squeeze(1), x.squeeze(2), x.flatten(), p.numel(x))
    yield from (x.unsqueeze(1).squeeze([1, 3]), x[0, :1].squeeze(), x.transpose([2, 0, -2]), p.concat([x, x * 2], -2))
    yield from (p.stack([x, -x], -1), *p.unstack(x, 2)[:2], *p.unbind(x, 2)[-2:], *p.split(x, 3, 2))
    yield from (*p.split(x, [1, -1, 2], 1), x[:, :1].expand([2, -1, 3, -1]), x[0, 0].expand([steps, 6]))
    yield from (x[0, 0].expand_as(x), x.tile([2, 1]), x[0, 0].tile([batch, 2]), x.flip([0, 2]), x.roll([1, -7], [1, 2]))
    yield from (x.roll(4), p.tril(x), p.triu(x, 1), *p.meshgrid(x[0, 0], x[:, 0, 0]), x.repeat_interleave(2, 1))
    yield x.repeat_interleave((x[0, 0].abs() * 2).astype("int64") + 1, 2)
    yield from (p.diag(x[0, 0]), p.diag(x[0, 0], 1, 2.0), p.diag(x[0], -1))


@case(floats("B", "T", 6), ints(high=4))
def slicing(x, i):
    yield from (x[1], x[:, -1], x[:, 1:-1, 2:], x[:, ::2], x[:, ::-1], x[..., 4:1:-2], x[:, i], x[:, i:], x[0, 1, 2])
    yield from (
        x[:, None, :i],
        x[:, i - 4],
        x[:, -20:20],
        p.strided_slice(x, [1, 2], [i.astype("int32"), -1], [9, 0], [2, -1]),
    )
    yield from (x[:, 3::-1], p.strided_slice(x, [1], [3], [-1], [-1]), x[:, i::-2], x[1, ::2, -1])


@case(floats("B", "T", 4), ints(high=4), floats("B", 4))
def assignment(x, i, row):
    every = slice(None)
    yield p.static.setitem(x * 1, (every, i), row)
    yield p.static.setitem(x * 1, every, row[:, None])
    yield p.static.setitem(x * 1, (every, -1), 7.0)
    yield p.static.setitem(x * 1, (0, slice(1, None, 2)), row[0])
    yield p.static.setitem(x * 1, (every, slice(i, i + 2), slice(None, None, -2)), row[:, None, :2])
    yield p.static.setitem(x * 1, (every, None, 2), row[:, None])
    yield p.static.setitem(x * 1, (1, 1), np.arange(4, dtype="float32"))
    yield p.static.setitem(x * 1, (every, slice(None, i)), -1.5)


@case(floats("B", 3, 4), ints("T"), ints("B", 2), floats("T", 3, 4), ints("B", 3, 2))
def indexing(x, rows, pairs, updates, deep):
    yield from (
        p.gather(x, rows, 1),
        p.gather(x, rows[0], 2),
        p.gather(x, rows[:, None] % 2),
        p.index_select(x, rows, 2),
    )
    yield from (p.gather_nd(x, pairs % 2), p.index_sample(x[:, 0], pairs), p.take_along_axis(x, deep, 2))
    yield from (p.scatter(x, rows % 2, updates, False), p.scatter(x, rows % 2, updates))
    yield from (p.scatter_nd_add(x, rows[:, None] % 2, updates), p.put_along_axis(x, deep[..., :1], x[..., :1], 2))
    yield from (p.put_along_axis(x, deep, x[..., :2], 2, "add"), p.masked_select(x, x > 0), p.nonzero(x > 1))
    yield from (F.one_hot(pairs, 4), F.embedding(pairs, x[0]), F.embedding(pairs, x[0], padding_idx=1))
    yield from (F.sequence_mask(rows), F.sequence_mask(pairs, 4, "float32"), p.masked_fill(x, x > 0, -3.0))
    yield p.index_add(x, rows % 2, 0, updates)
    yield p.index_put(x, (rows % 2, rows), updates[:, 0], accumulate=True)


@case(floats("B", 3), ints(1, low=2, high=6))
def creation(x, n):
    yield from (p.zeros_like(x), p.full_like(x, 2, "int32"), p.full([2, 1], -np.inf), p.full([p.shape(x)[0], 2], 1.5))
    yield from (p.full(p.shape(x), x[0, 0]), p.full([1], 2**40 + 1, "int64"), p.arange(n), p.arange(0.5, 3, 0.75))
    yield from (
        p.linspace(0, 1, 5),
        p.linspace(-1, 1, n.astype("int32")),
        p.eye(2, 3),
        p.empty([0, 2]),
        p.ones([2], "bool"),
    )
    yield from (
        p.assign(np.array([[1.5, 2]], "float32")),
        p.assign(np.array([3, 4])),
        p.assign(np.array([True, False])),
    )
    yield from (p.shape(p.empty_like(x)), p.shape(p.randn(p.shape(x))), p.uniform(p.shape(x), min=2, max=3).floor())


@case(floats("B", "T", 4), ints("B", low=1, high=6), floats(4, 4), ints("T", "B", 3))
def decoding(scores, lengths, transitions, parents):
    yield from p.text.viterbi_decode(scores, transitions, lengths, include_bos_eos_tag=False)
    yield from p.text.viterbi_decode(scores, transitions, lengths)
    yield F.gather_tree(parents * 2 + parents.flip(2), parents)


@case(floats("B", 4), ints("B", 1))
def losses(x, label):
    yield from F.softmax_with_cross_entropy(x, label, return_softmax=True)
    yield F.softmax_with_cross_entropy(x, label, ignore_index=1)
    yield F.softmax_with_cross_entropy(x, F.softmax(x * x), soft_label=True)


@case(floats("B", 3, 4), versions=(2,))
def old_format_only(x):
    yield raw("share_data", {"X": x})
    yield raw("reverse", {"X": x}, axis=[1])
    yield raw("squared_l2_norm", {"X": x})


@case(floats("B", 4), floats(3, 4), floats(1, low=1), versions=(2,))
def quantization(x, w, limit):
    results = ("Out", "OutScale")
    for round_type in (0, 1):
        inputs, kind = {"X": x, "InScale": limit}, "fake_quantize_dequantize_moving_average_abs_max"
        yield raw(kind, inputs, results, is_test=True, bit_length=4, round_type=round_type)
    yield raw("fake_quantize_dequantize_abs_max", {"X": w}, results)
    yield from (raw("fake_channel_wise_quantize_dequantize_abs_max", {"X": w}, results, quant_axis=k) for k in (0, 1))
    yield raw("moving_average_abs_max_scale", {"X": x}, results, is_test=True)


@case(floats("B", 4), ints("T", high=2), versions=(3,))
def new_format_only(x, rows):
    yield from (p.incubate.nn.functional.swiglu(x, x * 2), p.incubate.nn.functional.swiglu(x), p.round(x, 1))
    yield from (x[rows], x[:, rows], x[rows, rows], x[x > 0], p._C_ops.shape(x), p._C_ops.share_data_(x * 2))
    yield from (p._C_ops.reverse(x, [1]), p._C_ops.squared_l2_norm(x), p._C_ops.norm(x, 1, 1e-10, True)[0])
    yield p._C_ops.full_batch_size_like(x, [-1, 2], p.float32, 3.0, 0, 0, p.CPUPlace())
