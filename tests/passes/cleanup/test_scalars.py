import numpy as np
import pytest

from support import STEPS, all_but, loop, optimized, parse


@pytest.mark.parametrize(("reader", "fires"), [("Reshape(last, flat)", True), ("Shape(last)", False)])
def test_a_carry_becomes_a_scalar_only_if_nothing_sees_its_rank(reader, fires):
    states = ["int64[] k = first -> k2 -> last"]
    options = {"after": f"y = {reader}", "first": 1, "three": [3], "flat": [-1]}
    model = loop("(int64 n) => (int64[?] y)", states, "k2 = Mul(k, three)", **options)
    _, journal = optimized(model, [{"n": np.array(n)} for n in STEPS], skip=all_but())
    assert ("carries" in journal.rewrites_done()) == fires


@pytest.mark.parametrize(("other", "fires"), [([[2]], True), ([2, 3], False)])
def test_the_result_of_an_if_becomes_a_scalar_only_if_it_has_one_element(other, fires):
    text = """g (bool c, int64 k) => (int64[?] y) {
        r = If(c) <then_branch = t () => (int64[] a) { a = Neg(k) },
                   else_branch = e () => (int64[] b) { b = Mul(k, w) }>
        y = Reshape(r, flat)
    }"""
    feeds = [{"c": np.array(c), "k": np.array(5)} for c in (True, False)]
    _, journal = optimized(parse(text, w=other, flat=[-1]), feeds, skip=all_but("branches"))
    assert ("branches" in journal.rewrites_done()) == fires
