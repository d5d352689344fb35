import numpy as np
import pytest

from onnxloop.graph.loop import Loop
from onnxloop.passes.journal import Journal, Settings
from onnxloop.passes.pipeline import rewritten
from support import STEPS, all_but, loop, normal, optimized, per_step

SKIP = all_but("accumulators", "hoist", "counters", "speculate", "branches")
CONSTANTS = {"k0": 0, "k1": 1, "k3": 3, "k7": 7, "one": [1], "full": [2, 1], "first": np.zeros((), bool)}
FEEDS = [{"n": np.array(n), "seed": np.array(seed)} for n in STEPS for seed in ([1, 2], [3, 3], [0, 5])]


def decoder(read, initial, write="i", states=()):
    """Fills `ids`, a row a step, and stacks what `read` sees of them."""
    body = f"""t3 = Mul(t, k3) t2 = Mod(t3, k7) row = Unsqueeze(t2, one) later = Add(i, k1)
        where = Expand({write}, full) ids2 = ScatterElements<axis = 1>(ids, where, row) {read}"""
    states = ["int64[2] t = seed -> t2 -> u", "int64[2,?] ids = ids0 -> ids2 -> all", *states, "int64[2] seen -> seens"]
    signature = "(int64 n, int64[2] seed) => (int64[2,?] all, int64[?,2] seens)"
    return loop(signature, states, body, before="most = Min(n, k7)", limit="most", ids0=initial, **CONSTANTS)


@pytest.mark.parametrize("tensor", ["ids", "ids2"])
@pytest.mark.parametrize("fill", [0, 9])
@pytest.mark.parametrize("reduce", ["ReduceMax<axes = [1], keepdims = 0>(e)", "ReduceSum<keepdims = 0>(e, one)"])
def test_a_reduction_over_the_rows_becomes_a_running_one(tensor, fill, reduce):
    model = decoder(f"e = Add({tensor}, k1) seen = {reduce}", np.full((2, 7), fill))
    assert "ScatterElements" not in per_step(optimized(model, FEEDS, skip=SKIP)[0])


@pytest.mark.parametrize("read", ["seen = Gather<axis = 1>(ids, i)", "seen = Gather<axis = 1>(ids2, later)"])
def test_the_newest_row_is_carried(read):
    model = decoder(read, np.arange(16).reshape(2, 8), write="later")
    assert "ScatterElements" not in per_step(optimized(model, FEEDS, skip=SKIP)[0])


@pytest.mark.parametrize(
    "read",
    [
        "seen = ReduceMax<axes = [1], keepdims = 0>(ids2)",  # the rows do not start out alike
        "seen = Gather<axis = 1>(ids2, k0)",
        "seen = Gather<axis = 1>(ids, i)",  # not written yet
    ],
)
def test_other_reads_keep_the_scatter(read):
    model = decoder(read, np.arange(14).reshape(2, 7))
    assert "ScatterElements" in per_step(optimized(model, FEEDS, skip=SKIP)[0])


def test_a_decoder_that_stops_at_its_end_token_has_fixed_shapes():
    read = """ended = Equal(ids2, k3) flags = Cast<to = 7>(ended) seen = ReduceMax<axes = [1], keepdims = 0>(flags)
        every = ReduceMin(seen) stop = Cast<to = 9>(every) done2 = Or(done, stop) on = Not(done2)"""
    model = decoder(read, np.zeros((2, 7), np.int64), states=["bool[] done = first -> done2 -> v"])
    assert "ScatterElements" not in per_step(optimized(model, FEEDS)[0])
    graph = rewritten(model, Settings(), Journal(), lambda node: False).versions[-1].graph
    (view,) = [node for node in graph.walk() if isinstance(node, Loop)]
    assert all(map(view.keeps_shape, view.carries))
    assert all(view.body.outer_shape(value) is not None for node in view.body.walk() for value in node.outputs)


def history(read):
    """Appends a function of what `read` sees of the rows so far."""
    body = f"later = Add(i, k1) {read} h = Tanh(seen) row = Unsqueeze(h, one) hs2 = Concat<axis = 1>(hs, row)"
    states = ["float[2,?] hs = hs0 -> hs2 -> all"]
    return loop("(int64 n) => (float[2,?] all)", states, body, hs0=normal(2, 2), last=-1, **CONSTANTS)


@pytest.mark.parametrize(
    "read",
    [
        "seen = Gather<axis = 1>(hs, last)",
        "seen = Gather<axis = 1>(hs, later)",
        "sizes = Shape(hs) size = Gather(sizes, k1) at = Sub(size, k1) seen = Gather<axis = 1>(hs, at)",
        "sizes = Shape(hs) seen = Cast<to = 1>(sizes)",
    ],
)
def test_the_last_row_of_a_growing_tensor_is_carried(read):
    result, journal = optimized(history(read), [{"n": np.array(n)} for n in STEPS], skip=SKIP)
    assert "accumulators" in journal.rewrites_done()
    assert "Gather" not in per_step(result)


@pytest.mark.parametrize("read", ["seen = Gather<axis = 1>(hs, i)", "seen = ReduceMax<axes = [1], keepdims = 0>(hs)"])
def test_other_reads_keep_a_tensor_growing(read):
    _, journal = optimized(history(read), [{"n": np.array(n)} for n in STEPS], skip=SKIP)
    assert "accumulators" not in journal.rewrites_done()
