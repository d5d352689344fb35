import numpy as np
import pytest

from support import STEPS, all_but, loop, normal, optimized, per_step, reasons

SIGNATURE = "(int64 n, int64 k, float[3] x) => (float[3] y)"
FEEDS = [{"n": np.array(n), "k": np.array(1), "x": normal(3)} for n in STEPS]


def hoisted(work, feeds=FEEDS, limit="n"):
    model = loop(SIGNATURE, ["float[3] h = x -> h2 -> y"], f"{work} h2 = Add(h, e)", limit=limit, two=2)
    result, journal = optimized(model, feeds, skip=all_but("hoist"))
    return set(per_step(result)) - {"Add", "Identity"}, reasons(journal, "hoist")


def test_invariant_work_leaves_the_loop():
    assert hoisted("s = Sin(x) e = Exp(s)") == (set(), "")


@pytest.mark.parametrize("work", ["e = Gather(x, k)", "q = Div(n, k) e = Cast<to = 1>(q)"])
def test_work_that_can_fail_leaves_only_a_loop_that_always_runs(work):
    bad = [FEEDS[0] | {"k": np.array(k)} for k in (0, 99)]
    left, reason = hoisted(work, FEEDS + bad)
    assert left and "may run zero times" in reason
    assert hoisted(work, limit="two") == (set(), "")


def test_random_work_stays():
    left, reason = hoisted("e = RandomUniformLike<seed = 1.0>(x)")
    assert left == {"RandomUniformLike"} and "random" in reason
