import numpy as np
import pytest

from support import STEPS, all_but, loop, normal, optimized, per_step

FEEDS = [{"n": np.array(n), "x": normal(3)} for n in (-2, *STEPS)]
SIGNATURE = "(int64 n, float[3] x) => (float[3] y, int64 end)"
STATES = ["float[3] h = x -> h2 -> y", "int64 t = k1 -> t2 -> end"]


def left_in_the_step(body, entry="Less(k1, n)"):
    options = {"k0": 0, "k1": 1, "k3": 3, "level": np.float32(0.6), "yes": True}
    model = loop(SIGNATURE, STATES, f"h2 = Sin(h) {body}", before=f"s = {entry}", limit='""', start="s", **options)
    return set(per_step(optimized(model, FEEDS, skip=all_but("counters"))[0])) - {"Sin", "Identity"}


@pytest.mark.parametrize("entry", ["Less(k1, n)", "Identity(yes)", "Greater(n, k3)"])
@pytest.mark.parametrize(
    "body",
    [
        "t2 = Add(t, k1) on = Less(t2, n)",
        "t2 = Add(t, k3) on = LessOrEqual(t2, n)",
        "t2 = Add(t, k3) past = GreaterOrEqual(t, n) on = Not(past)",
        "t2 = Sub(t, k1) low = Neg(n) on = Greater(t2, low)",
    ],
)
def test_a_while_loop_on_a_counter_is_counted(body, entry):
    assert not left_in_the_step(body, entry)


def test_a_test_of_the_data_stays_beside_the_count():
    body = "t2 = Add(t, k1) a = Less(t2, n) m = ReduceMax<keepdims = 0>(h2) b = Greater(m, level) on = And(a, b)"
    assert left_in_the_step(body) == {"ReduceMax", "Greater", "Add"}


def test_a_counter_that_grows_unevenly_stays():
    assert left_in_the_step("t2 = Mul(t, k3) on = Less(t2, n)") == {"Mul", "Less"}
