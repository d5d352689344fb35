import numpy as np
import pytest

from support import STEPS, loop, normal, operators, optimized, reasons

BRANCHING = """r = Gather(x, i) s = ReduceSum<keepdims = 0>(r) up = Greater(s, zero)
    g = If(up) <then_branch = a () => (float[B] p) { p = CumSum(h, axis) },
                else_branch = b () => (float[B] q) { q = Gather(x, i) }>"""


def model(limit, body=BRANCHING, steps=0):
    signature = "(int64 n, float[7,B] x, float[B] h0) => (float[B] y, float[N,B] ys)"
    states = ["float[B] h = h0 -> g -> y", "float[B] g -> ys"]
    return loop(signature, states, body, limit=limit, known=np.int64(steps), zero=np.float32(0), axis=np.int64(0))


def unrolled(model, **settings):
    result, journal = optimized(model, [{"n": np.array(3), "x": normal(7, 2), "h0": normal(2)}], **settings)
    return not operators(result)["Loop"] + operators(result)["Scan"], reasons(journal, "unroll")


@pytest.mark.parametrize("steps", STEPS)
def test_known_trip_counts(steps):
    assert unrolled(model("known", steps=steps), unroll=True) == (True, "")
    assert unrolled(model("known", steps=steps))[0] == (steps < 2)


@pytest.mark.parametrize("source", [model("n"), model("known", f"{BRANCHING} on = Not(up)", 7)])
def test_unknown_trip_counts_stay(source):
    assert unrolled(source, unroll=True) == (False, "the number of steps is only known at run time")
