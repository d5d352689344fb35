"""Carries that need no loop: delayed inputs, and results that each step overwrites."""

import numpy as np
import pytest

from support import STEPS, loop, normal, optimized, per_step

SIGNATURE = "(int64 n, float[7,2] x, float[2] h0) => (float[2] y, float[A,B] z)"
FEEDS = [{"n": np.array(steps), "x": normal(7, 2), "h0": normal(2)} for steps in STEPS]
STATE = "float[2] h = h0 -> g -> y"


@pytest.mark.parametrize(("operand", "stays"), [("r", False), ("d", True)])
def test_a_delayed_input_needs_no_loop(operand, stays):
    model = loop(SIGNATURE, [STATE, "float[2] d -> z"], f"r = Gather(x, i) d = Sub(r, h) g = Sin({operand})")
    assert bool(per_step(optimized(model, FEEDS)[0])) == stays


@pytest.mark.parametrize(("limit", "stays"), [("five", False), ("n", True)])
def test_only_the_last_step_of_a_loop_that_surely_runs(limit, stays):
    body = "r = Gather(x, i) g = Hardmax(r)"
    model = loop(SIGNATURE, [STATE], body, limit=limit, after="z = Identity(x)", five=np.int64(5))
    assert bool(per_step(optimized(model, FEEDS)[0])) == stays


@pytest.mark.parametrize(("limit", "stays"), [("five", 0), ("n", 1)])
def test_a_last_value_is_finished_after_the_loop(limit, stays):
    states = ["float[2] h = h0 -> g -> unused", "float[2] e = h0 -> f -> y"]
    model = loop(SIGNATURE, states, "g = Sin(h) f = Exp(g)", limit=limit, after="z = Identity(x)", five=np.int64(5))
    assert per_step(optimized(model, FEEDS)[0])["Exp"] == stays
