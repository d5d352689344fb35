import numpy as np
import pytest

from support import STEPS, all_but, loop, normal, operators, optimized, per_step

CONSTANTS = {"k1": 1, "k2": 2, "minus": -1, "one": [1], "zero": [0]}


def left_in_the_step(read):
    signature = "(int64 n, float[3,T] x, float[3] h0) => (float[3] y)"
    model = loop(signature, ["float[3] h = h0 -> h2 -> y"], f"{read} s = Sin(h) h2 = Add(s, row)", **CONSTANTS)
    feeds = [{"n": np.array(n), "x": normal(3, size), "h0": normal(3)} for n in STEPS for size in (2 * n, 50)]
    result, _ = optimized(model, feeds, skip=all_but("slices", "hoist"))
    return set(per_step(result)), operators(result)


@pytest.mark.parametrize(
    "position", ["Identity(i)", "Add(i, k1)", "Mul(i, k2)", "Sub(minus, i)", "Sub(n, i)", "Sub(i, k1)"]
)
def test_indexing_by_the_step_becomes_a_scanned_input(position):
    left, everything = left_in_the_step(f"at = {position} row = Gather<axis = 1>(x, at)")
    assert "Gather" not in left and everything["Scan"] == 1


@pytest.mark.parametrize("read", ["at = Div(i, k2)", "at = Identity(i) on = Less(i, k1)"])
def test_an_uneven_index_or_an_early_exit_keeps_the_gather(read):
    assert "Gather" in left_in_the_step(f"{read} row = Gather<axis = 1>(x, at)")[0]


@pytest.mark.parametrize(("limit", "sliced"), [("length", True), ("n", False)])
def test_a_slice_counts_only_where_it_is_proven_not_to_be_empty(limit, sliced):
    body = "a = Unsqueeze(i, zero) b = Add(a, one) row = Slice(x, a, b) t = ReduceSum(row) h2 = Add(h, t)"
    signature, before = "(int64 n, float[T] x, float[1] h0) => (float[1] y)", "length = Size(x)"
    model = loop(signature, ["float[1] h = h0 -> h2 -> y"], body, before=before, limit=limit, **CONSTANTS)
    feeds = [{"n": np.array(4), "x": normal(n), "h0": normal(1)} for n in STEPS]
    assert ("Slice" not in per_step(optimized(model, feeds, skip=all_but("slices"))[0])) == sliced
