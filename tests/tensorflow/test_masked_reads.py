import numpy as np
import pytest

from support import STEPS, loop, normal, operators, optimized

SIGNATURE = "(int64 n, float[T,2,3] x, int64[2,1] lengths, float[2,3] h0) => (float[2,3] last, float[T,2,3] ys)"
FEEDS = [{"n": np.array(n), "x": normal(n, 2, 3), "lengths": np.array([[2], [5]]), "h0": normal(2, 3)} for n in STEPS]


@pytest.mark.parametrize(
    ("output", "fires"),
    [
        ("y = Where(done, zero, new)", True),
        ("p = MatMul(new, w) t = Tanh(p) y = Where(done, zero, t)", True),
        ("y = Where(done, new, zero)", False),
        ("p = MatMul(new, w) q = Where(done, zero, p) y = Add(p, q)", False),
        ("p = MatMul(new, w) t = Softmax <axis = 0> (p) y = Where(done, zero, t)", False),
        ("p = MatMul(mix, new) y = Where(done, zero, p)", False),
    ],
)
def test_only_rows_that_count_may_come_from_the_masked_state(output, fires):
    body = f"""row = Gather(x, i) p0 = MatMul(h, w) s = Add(p0, row) new = Tanh(s)
        done = GreaterOrEqual(i, lengths) kept = Where(done, h, new) {output}"""
    states = ["float[2,3] h = h0 -> kept -> last", "float[2,3] y -> ys"]
    model = loop(SIGNATURE, states, body, w=normal(3, 3), mix=normal(2, 2), zero=np.float32(0))
    result, journal = optimized(model, FEEDS)
    assert ("masked-reads" in journal.rewrites_done()) == fires
    assert operators(result)["Where"]
