"""A kernel's working memory does not grow with the steps, and its model says how much it is."""

import numpy as np
import pytest
from kernel_support import compiled

from onnxloop.report.footprint import footprint
from support import loop, nodes, normal, parse


def working(model, **shapes):
    found = footprint(model, shapes)
    assert not found.unknown
    return found.where.bytes - found.output_bytes


@pytest.mark.parametrize(("pads", "constant"), [([3, 3], True), ([2, 1], False)], ids=["causal", "looks ahead"])
def test_a_convolution_before_a_loop(pads, constant, tmp_path):
    before = f"""shape = Shape(x) n = Gather(shape, one) u = MatMul(x, w) t = Transpose<perm = [0, 2, 1]>(u)
        c = Conv<group = 256, pads = {pads}>(t, taps)"""
    states = ["float[B,256] h = h0 -> next -> last", "float[B,256] next -> ys"]
    body = "row = Gather<axis = 2>(c, i) sum = Add(h, row) next = Tanh(sum)"
    signature = "(float[B,T,8] x, float[B,256] h0) => (float[B,256] last, float[T,B,256] ys)"
    model = loop(signature, states, body, before=before, one=1, w=normal(8, 256) / 4, taps=normal(256, 1, 4) / 4)
    feeds = [{"x": normal(2, steps, 8), "h0": normal(2, 256)} for steps in (1, 2, 24, 25, 203)]
    result = compiled(model, feeds, tmp_path, cuda=False)
    assert (working(result, x=(2, 1000, 8)) == working(result, x=(2, 100_000, 8))) == constant


def test_both_directions_write_into_the_output(tmp_path):
    text = """g (float[T,B,4] x) => (float[T,B,32] y) {
        rows = GRU<hidden_size = 16, direction = "bidirectional">(x, w, r)
        a = Gather<axis = 1>(rows, zero) b = Gather<axis = 1>(rows, one) y = Concat<axis = 2>(a, b) }"""
    model = parse(text, w=normal(2, 48, 4), r=normal(2, 48, 16) / 4, zero=0, one=1)
    result = compiled(model, [{"x": normal(steps, 5, 4)} for steps in (1, 50)], tmp_path)
    assert 0 < working(result, x=(1000, 5, 4)) == working(result, x=(100_000, 5, 4))


def test_buffers_that_are_not_needed_together_share_their_place(tmp_path):
    steps = " ".join(f"s{k} = Softmax<axis = {k % 2}>(v{k}) v{k + 1} = Sin(s{k})" for k in range(6))
    model = parse(f"g (float[N,N] v0) => (float[N,N] v6) {{ {steps} }}")
    result = compiled(model, [{"v0": normal(n, n)} for n in (0, 1, 37)], tmp_path, cuda=False)
    assert working(result, v0=(512, 512)) < 3 * 512 * 512 * 4  # there are five tensors between the ends


def test_a_product_that_stays_outside_the_kernel_runs_in_blocks(tmp_path):
    states = ["float[600] h = h0 -> next -> last"]
    body = "row = Gather(x, i) a = MatMul(row, w) sum = Add(h, a) next = Tanh(sum)"
    signature, before = "(float[T,2000] x, float[600] h0) => (float[600] last)", "s = Shape(x) n = Gather(s, zero)"
    model = loop(signature, states, body, before=before, zero=0, w=normal(2000, 600) / np.float32(100))
    feeds = [{"x": normal(steps, 2000), "h0": normal(600)} for steps in (0, 1, 7, 103)]
    result = compiled(model, feeds, tmp_path, whole=False, cuda=False, memory_budget=100_000)
    assert any(node.name.endswith("/blocks") for node in nodes(result.graph))
    assert working(result, x=(100_000, 2000)) < 200_000
