import numpy as np
import pytest

from support import STEPS, all_but, loop, nodes, normal, optimized, per_step

FEEDS = [{"n": np.array(n), "x": normal(3), "z": normal(3, seed=1)} for n in STEPS]
SIGNATURE = "(int64 n, float[3] x, float[3] z) => (float[3] a, float[3] b)"


def carried(states, body, signature=SIGNATURE, **options):
    """How many carries are left."""
    result, _ = optimized(loop(signature, states, body, **options), FEEDS, skip=all_but())
    return len(next(node for node in nodes(result.graph) if node.op_type == "Loop").input) - 2


def test_a_constant_carry_is_captured():
    assert carried(["float[3] h = x -> h2 -> a", "float[3] w = z -> w -> b"], "h2 = Add(h, w)") == 1


@pytest.mark.parametrize(("initial", "left"), [("x", 1), ("z", 2)])
def test_carries_merge_only_if_they_start_alike(initial, left):
    assert carried(["float[3] h = x -> s -> a", f"float[3] g = {initial} -> s -> b"], "s = Add(h, g)") == left


def test_swapped_carries_stay():
    assert carried(["float[3] h = x -> g -> a", "float[3] g = z -> h -> b"], "") == 2


@pytest.mark.parametrize(("limit", "left"), [("three", 1), ("n", 2)])
def test_a_placeholder_goes_only_if_a_step_overwrites_it(limit, left):
    states = ["float[3] h = x -> s -> a", "float[] last = nothing -> s -> b"]
    signature = SIGNATURE.replace("float[3] b", "float[3] c")
    options = {"after": "c = Add(b, x)", "three": 3, "nothing": np.float32(5)}
    assert carried(states, "s = Sin(h)", signature, limit=limit, **options) == left


@pytest.mark.parametrize(("first", "decided"), [(False, True), (True, False)])
def test_a_flag_that_ends_the_loop_is_known_inside_it(first, decided):
    states = ["float[3] h = x -> s -> a", "bool done = first -> done2 -> unused", "float[3] g = z -> h -> b"]
    body = "s = Sin(h) late = Greater(i, two) done2 = Or(done, late) on = Not(done2)"
    result, _ = optimized(loop(SIGNATURE, states, body, first=first, two=2), FEEDS, skip=all_but())
    assert ("Or" not in per_step(result)) == decided
