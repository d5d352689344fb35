"""The rewrites that make a loop hold less: sink, stacks and captures."""

import numpy as np
import pytest

from onnxloop.report.footprint import footprint
from support import STEPS, all_but, loop, normal, operators, optimized, parse, per_step, reasons

LENGTH = "shape = Shape(x) n = Gather(shape, one)"
OUTER = "u = Unsqueeze(x, last_axis) p = Mul(u, a)"


def state_space(producer, outputs="", width=16):
    signature = f"(float[B,T,64] x, float[B,64,{width}] h0) => (float[B,64,{width}] last {outputs})"
    states, body = ["float[] h = h0 -> next -> last"], "row = Gather<axis = 1>(decay, i) next = Mul(h, row)"
    model = loop(signature, states, body, before=f"{LENGTH} {producer}", one=1, last_axis=[-1], a=normal(64, width) / 9)
    return model, [{"x": normal(2, steps, 64), "h0": normal(2, 64, width)} for steps in STEPS]


@pytest.mark.parametrize("product", [OUTER, 'p = Einsum<equation = "btd,dn->btdn">(x, a)'])
def test_a_large_producer_moves_into_the_step(product):
    model, feeds = state_space(f"{product} decay = Exp(p)")
    result, _ = optimized(model, feeds)
    assert per_step(result)["Exp"] == 1
    before, after = (footprint(m, {"x": (2, 1000, 64)}).peak_bytes for m in (model, result))
    assert after * 8 < before


@pytest.mark.parametrize(
    ("producer", "outputs", "width"),
    [
        (f"{OUTER} decay = Exp(p)", ", float[B,T,64,16] p", 16),
        (f"{OUTER} decay = Softmax<axis = 1>(p)", "", 16),
        (f"{OUTER} decay = Exp(p)", "", 2),
    ],
    ids=["needed elsewhere", "mixes steps", "not much larger"],
)
def test_a_producer_stays(producer, outputs, width):
    model, feeds = state_space(producer, outputs, width)
    _, journal = optimized(model, feeds[1:])
    assert "sink" not in journal.rewrites_done() and ("elsewhere" in reasons(journal, "sink")) == bool(outputs)


def stacking(reader, outputs="float[] z"):
    states = ["float[2,600] h = h0 -> next -> last", "float[2,600] y -> ys"]
    body = "row = Gather(x, i) sum = Add(h, row) next = Tanh(sum) e = Mul(sum, row) y = Sub(e, next)"
    numbers = {"zero": 0, "end": -1, "five": 5, "begin": [1], "stop": [9], "axis": [2], "ends": [-1], "first": [0]}
    model = loop(
        f"(float[T,2,600] x, float[2,600] h0) => ({outputs})",
        states,
        body,
        before="shape = Shape(x) n = Gather(shape, zero)",
        after=reader,
        **numbers,
    )
    return model, [{"x": normal(steps, 2, 600), "h0": normal(2, 600)} for steps in STEPS]


@pytest.mark.parametrize(
    ("reader", "outputs", "fewest"),
    [
        ("z = Gather(ys, end)", "float[2,600] z", 1),
        ("t = Transpose<perm = [2, 0, 1]>(ys) z = Gather<axis = 1>(t, end)", "float[600,2] z", 1),
        ("z = Slice(ys, begin, stop, axis)", "float[T,2,8] z", 0),
        ("t = Transpose<perm = [2, 0, 1]>(ys) z = Gather(t, five)", "float[T,2] z", 0),
    ],
)
def test_only_what_is_read_is_stacked(reader, outputs, fewest):
    model, feeds = stacking(reader, outputs)
    result, journal = optimized(model, feeds[fewest:], skip=all_but("stacks", "slices"))
    assert "stacks" in journal.rewrites_done()
    assert footprint(result, {"x": (1000, 2, 600)}).peak_bytes < 1000 * 1200 * 4 / 10
    optimized(model, feeds[fewest:])


@pytest.mark.parametrize(
    ("reader", "outputs", "fewest"),
    [
        ("z = Gather(ys, zero)", "float[2,600] z", 1),
        ("z = Gather(ys, end)", "float[2,600] z, float[T,2,600] ys", 1),
        ("z = Slice(ys, ends, stop, first)", "float[?,2,600] z", 0),
    ],
    ids=["another row", "all rows too", "empty after no steps"],
)
def test_a_stack_stays(reader, outputs, fewest):
    model, feeds = stacking(reader, outputs)
    assert "stacks" not in optimized(model, feeds[fewest:])[1].rewrites_done()


@pytest.mark.parametrize(("use", "fires"), [("part = Gather(big, k)", True), ("part = Gather(big, i)", False)])
def test_a_loop_captures_only_the_row_that_it_reads(use, fires):
    signature = "(float[50,64] x, float[64] h0, int64 n, int64 k) => (float[64] last)"
    model = loop(signature, ["float[64] h = h0 -> next -> last"], f"{use} next = Add(h, part)", before="big = Exp(x)")
    feeds = [{"x": normal(50, 64), "h0": normal(64), "n": np.array(n), "k": np.array(3 if n else 99)} for n in STEPS]
    result, _ = optimized(model, feeds, skip=all_but("captures"))
    assert ("Gather" not in per_step(result)) == fires


@pytest.mark.parametrize(
    ("use", "fires"), [("s = Size(big) a = Cast<to = 1>(s)", True), ("a = ReduceSum<keepdims = 0>(big)", False)]
)
def test_a_branch_captures_only_the_shape_that_it_reads(use, fires):
    model = parse(f"""g (float[N,64] x, bool c) => (float y) {{ big = Exp(x) m = ReduceMax<keepdims = 0>(big)
        y = If(c) <then_branch = t () => (float a) {{ {use} }}, else_branch = e () => (float b) {{ b = Neg(m) }}> }}""")
    feeds = [{"x": normal(n, 64), "c": np.array(c)} for n in STEPS[1:] for c in (True, False)]
    result, _ = optimized(model, feeds, skip=all_but("captures"))
    assert any(node.op_type == "Size" for node in result.graph.node) == fires and operators(result)["If"] == 1
