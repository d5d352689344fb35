import numpy as np
import pytest

from support import STEPS, all_but, loop, normal, optimized, per_step

FEEDS = [{"n": np.array(n), "x": normal(2, batch, 3)} for n in STEPS for batch in (0, 2)]
CONSTANTS = {"k0": 0, "last": -1, "zero": [0], "one": [1], "two": [2]}
ROWS = "p = Add(a, b) q = Sin(a) s2 = Concat<axis = 0>(p, q)"


def left_in_the_step(body):
    model = loop("(int64 n, float[2,B,3] x) => (float[2,B,3] y)", ["float[2,B,3] s = x -> s2 -> y"], body, **CONSTANTS)
    return per_step(optimized(model, FEEDS, skip=all_but())[0])


@pytest.mark.parametrize(
    "body",
    [
        f"a, b = Split(s) {ROWS}",
        f"a = Slice(s, one, two) b = Slice(s, zero, one) {ROWS}",
        """a = Gather(s, k0) b = Gather(s, last) p = Add(a, b) u = Unsqueeze(p, zero) v = Unsqueeze(a, zero)
           s2 = Concat<axis = 0>(u, v)""",
    ],
)
def test_packed_states_are_carried_apart(body):
    assert set(left_in_the_step(body)) <= {"Add", "Sin", "Identity"}


@pytest.mark.parametrize(
    "body", [f"t = Cos(s) a, b = Split(t) {ROWS}", f"a = Slice(s, one, two) b = ReduceMax<axes = [0]>(s) {ROWS}"]
)
def test_a_state_that_is_read_whole_stays_packed(body):
    assert "Concat" in left_in_the_step(body)
