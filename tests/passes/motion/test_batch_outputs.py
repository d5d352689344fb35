import numpy as np
import pytest

from support import STEPS, all_but, loop, normal, optimized, per_step, reasons

SKIP = all_but("batch-outputs")


def rewritten(body, width=4, **settings):
    states = [f"float[B,{width}] h = x -> h2 -> last", "float[B,?] y -> ys"]
    signature = f"(int64 n, float[B,{width}] x) => (float[B,?] last, float[?,B,?] ys)"
    model = loop(signature, states, body, w=normal(4, 4), k2=2)
    return optimized(model, [{"n": np.array(n), "x": normal(2, width)} for n in STEPS], skip=SKIP, **settings)


@pytest.mark.parametrize("stop", ["", "on = Less(i, k2)"])
def test_work_on_the_outputs_leaves_the_loop(stop):
    result, _ = rewritten(f"h2 = Sin(h) p = MatMul(h2, w) y = Softmax(p) {stop}")
    assert not {"MatMul", "Softmax"} & set(per_step(result))


def test_work_that_feeds_the_state_stays():
    assert "MatMul" in per_step(rewritten("y = MatMul(h, w) h2 = Sin(y)")[0])


def test_a_large_state_is_not_stacked_for_a_small_output():
    result, journal = rewritten("h2 = Sin(h) y = ReduceMax<axes = [1]>(h2)", width=4096)
    assert "ReduceMax" in per_step(result)
    assert "much larger" in reasons(journal, "batch-outputs")


def test_kernels_keep_all_but_products_and_what_follows():
    result, _ = rewritten("h2 = Sin(h) e = Exp(h2) p = MatMul(e, w) y = Abs(p)", for_kernels=True)
    assert set(per_step(result)) - {"Identity"} == {"Sin", "Exp"}
