"""The rewrites that leave a step with fewer, larger operators."""

import numpy as np
import pytest

from support import STEPS, loop, normal, operators, optimized, parse, per_step, reasons

N = 24
WEIGHTS = {
    **{name: normal(N, N, seed=ord(name)) / N for name in "PQR"},
    **{f"at{k}": np.array([k * N]) for k in range(4)},
    **{f"axis{k}": np.array([k]) for k in range(3)},
    "wide": normal(N, 3 * N) / N,
    "tall": normal(2 * N, N) / N,
    "bias": normal(N),
    "holes": np.arange(N, dtype=np.float32),
}
FEEDS = [{"n": np.array(steps), "x": normal(steps, 2, N), "h0": normal(2, N)} for steps in STEPS]
SIGNATURE = f"(int64 n, float[T,B,{N}] x, float[B,{N}] h0) => (float[B,{N}] y)"


def stepping(body):
    return loop(SIGNATURE, [f"float[B,{N}] h = h0 -> g -> y"], f"r = Gather(x, i) {body}", **WEIGHTS)


def step(body, **settings):
    return per_step(optimized(stepping(body), FEEDS, **settings)[0])


@pytest.mark.parametrize("for_kernels", [False, True])
def test_the_input_half_of_a_product_leaves(for_kernels):
    body = "j = Concat<axis = 1>(h, r) z = Gemm(j, tall, bias) g = Sin(z)"
    assert step(body, for_kernels=for_kernels) == {"Gemm": 1, "Sin": 1}
    assert step("c = Cos(h) j = Concat<axis = 1>(h, c) z = MatMul(j, tall) g = Add(z, r)")["Concat"]


def test_products_and_their_activations_merge():
    gates = " ".join(
        f"a{w} = MatMul(h, {w}) i{w} = MatMul(r, {w}) z{w} = Add(a{w}, i{w}) s{w} = Sin(z{w})" for w in "PQR"
    )
    body = f"{gates} u = Mul(sP, sQ) g = Sub(u, sR)"
    assert step(body) == {"Gemm": 1, "Sin": 1, "Split": 1, "Mul": 1, "Sub": 1}
    assert step(body, for_kernels=True)["Sin"] == 3
    assert step("a = MatMul(h, P) b = MatMul(h, Q) g = Mul(a, b)")["MatMul"] == 2


@pytest.mark.parametrize(("last", "slices"), [("at2, at3", 0), ("at1, at2", 2)])
def test_slices_that_tile_a_tensor_are_one_split(last, slices):
    cuts = f"a = Slice(z, at0, at1, axis1) b = Slice(z, at1, at2, axis1) c = Slice(z, {last}, axis1)"
    assert step(f"z = MatMul(h, wide) {cuts} u = Max(a, b) g = Sub(u, c)")["Slice"] == slices


def test_some_adjacent_gates_share_an_operator():
    body = "j = Concat<axis = 1>(h, h, h, h) z = Cos(j) a, b, c, d = Split<axis = 1>(z) p = {}(a) q = Sin(b) s = Sin(c)"
    body += " t = Sin(d) u = Mul(p, q) v = Mul(s, t) g = Sub(u, v)"
    assert step(body.format("Abs"))["Sin"] == 1
    assert step(body.format("Sin").replace("q = Sin", "q = Abs"))["Sin"] == 3


@pytest.mark.parametrize(("scale", "left"), [("bias", 0), ("holes", 1)])
def test_bias_and_scale_fold_into_the_product(scale, left):
    found = step(f"a = MatMul(h, P) b = Add(a, bias) c = Mul(b, {scale}) d = Add(r, c) g = Sin(d)")
    assert (found["Gemm"], found["Mul"], found["Add"]) == (1, left, left)


def test_a_product_that_others_read_is_left_alone():
    assert step("a = MatMul(h, P) b = Mul(a, bias) g = Max(a, b)")["Mul"] == 1


def test_negation():
    assert step("a = Neg(h) b = Add(a, r) g = Sin(b)") == {"Sub": 1, "Sin": 1}
    assert step("a = Neg(h) b = Sub(a, r) g = Sin(b)")["Neg"] == 1


@pytest.mark.parametrize(("vector", "axis", "left"), [(2, 1, 0), (1, 2, 0), (1, 1, 1)])
def test_multiply_and_sum(vector, axis, left):
    body = f"v = Unsqueeze(h, axis{vector}) m = Mul(v, P) s = ReduceSum<keepdims = 0>(m, axis{axis}) g = Add(s, r)"
    assert step(body)["ReduceSum"] == left


def test_reshapes_cancel_within_a_step_and_across_its_end():
    body = "v = Unsqueeze(h, axis1) s = Softmax(v) a = Squeeze(s, axis1) b = Mul(a, r) c = Unsqueeze(b, axis1)"
    body += " d = Softmax(c) e = Squeeze(d, axis1)"
    assert step(f"{body} g = Add(e, bias)") == {"Softmax": 2, "Mul": 1, "Add": 1}
    assert step(f"{body} g = Add(e, a)").keys() & {"Squeeze", "Reshape"}


@pytest.mark.parametrize("size", [2, "N", 30])
def test_log_sum_exp(size):
    signature = f"(int64 n, float[{size},{size}] x, float[{size}] h0) => (float[{size}] y)"
    body = "a = Add(x, h) s = ReduceLogSumExp<axes = [1], keepdims = 0>(a) g = Tanh(s)"
    feeds = []
    for length in [0, 2, 30] if size == "N" else [size]:
        x = normal(length, length)
        x[:1], x[1:2, :1], x[2:3, :1] = -np.inf, np.inf, -np.inf
        feeds += [{"n": np.array(steps), "x": x, "h0": normal(length)} for steps in STEPS]
    found = per_step(optimized(loop(signature, [f"float[{size}] h = h0 -> g -> y"], body), feeds)[0])
    assert (found["ReduceLogSumExp"], found["Exp"]) == (size != 30, size != 2)


@pytest.mark.parametrize(
    ("length", "attributes", "left"),
    [
        (4, "pads = [1, 1]", 0),
        (7, "pads = [2, 0], strides = [2], dilations = [2]", 0),
        (3, "group = 1", 0),
        (11, "group = 1", 1),
    ],
)
def test_conv_over_few_positions(length, attributes, left):
    text = f"g (float[B,5,{length}] x) => (float[B,2,P] y) {{ y = Conv<{attributes}>(x, W, b) }}"
    late = normal(3, 5, length)
    late[0, 0, -1] = np.nan
    result, _ = optimized(parse(text, W=normal(2, 5, 3), b=normal(2)), [{"x": late}, {"x": normal(0, 5, length)}])
    assert operators(result)["Conv"] == left


@pytest.mark.parametrize(("length", "left"), [(4, 0), (11, 2)])
def test_convs_that_share_weights_become_products_together_or_not_at_all(length, left):
    signature = f"(float[B,5,4] x, float[C,5,{length}] z) => (float[B,2,2] y, float[C,2,P] w)"
    text = f"g {signature} {{ y = Conv(x, W) w = Conv(z, W) }}"
    feeds = [{"x": normal(n, 5, 4), "z": normal(3, 5, length)} for n in (0, 1, 3)]
    assert operators(optimized(parse(text, W=normal(2, 5, 3)), feeds)[0])["Conv"] == left


@pytest.mark.parametrize(("start", "loops"), [("h0", 1), ("first", 2)])
def test_independent_loops_merge(start, loops):
    model = loop(SIGNATURE, [f"float[B,{N}] h = h0 -> g -> first"], "r = Gather(x, i) a = Mul(r, h) g = Sin(a)")
    state = f"float[B,{N}] h = {start} -> g -> second"
    other = loop(SIGNATURE, [state], "r = Gather(x, i) a = Sub(r, h) g = Cos(a)", after="y = Add(first, second)")
    model.graph.node.extend(other.graph.node)
    result, journal = optimized(model, FEEDS)
    assert operators(result)["Scan"] == loops
    assert ("needs a result" in reasons(journal, "merge-loops")) == (loops == 2)
