import numpy as np
import pytest

from support import STEPS, all_but, loop, normal, optimized


@pytest.mark.parametrize(
    ("work", "fires"),
    [("Sin(h)", True), ("MatMul(h, w)", True), ("Softmax<axis = 0>(h)", False), ("ReduceSum(h)", False)],
)
def test_a_state_starts_out_broadcast_only_if_no_step_could_tell(work, fires):
    signature = "(int64 n, float[B,3] x, float[1,3] h0) => (float[?,3] y)"
    model = loop(signature, ["float[?,3] h = h0 -> h2 -> y"], f"a = {work} h2 = Add(a, x)", w=normal(3, 3))
    feeds = [{"n": np.array(n), "x": normal(batch, 3), "h0": normal(1, 3)} for n in STEPS for batch in (1, 4)]
    _, journal = optimized(model, feeds, skip=all_but("widen"))
    assert ("widen" in journal.rewrites_done()) == fires


def test_the_shape_after_zero_steps_holds_for_an_empty_batch():
    signature = "(int64 n, float[B,C] x, float[1,1] h0) => (float[?,?] y)"
    model = loop(signature, ["float[?,?] h = h0 -> h2 -> y"], "h2 = Add(h, x)")
    shapes = [(0, 3), (2, 0), (0, 0), (2, 3)]
    feeds = [{"n": np.array(n), "x": normal(*shape), "h0": normal(1, 1)} for n in STEPS for shape in shapes]
    assert "widen" in optimized(model, feeds, skip=all_but("widen"))[1].rewrites_done()
