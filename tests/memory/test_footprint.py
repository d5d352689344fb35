"""The prediction against what ONNX Runtime's profiler reports of its arena."""

import json
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest

from onnxloop.passes.journal import Journal, Settings
from onnxloop.passes.pipeline import optimize_model
from onnxloop.report.footprint import footprint
from support import all_but, loop, normal, optimized, parse

MODELS = Path(__file__).parents[2] / "models"
ROW = 1024 * 4


def profile(model, feed, folder):
    """The nodes in the order in which they ran, and the most bytes that were asked for at once."""
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix, options.intra_op_num_threads = True, str(folder / "run"), 1
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    session.run(None, feed)
    events = [
        event["args"] for event in json.loads(Path(session.end_profiling()).read_text()) if event["cat"] == "Node"
    ]
    return [event["op_name"] for event in events], max(int(event["mem_bytes_requested_in_use"]) for event in events)


@pytest.mark.parametrize("budget", [None, 2**20, 2**30])
def test_the_peak_of_a_model_and_of_both_optimized_forms(budget, tmp_path):
    model, feed = onnx.load(MODELS / "slstm" / "model.onnx"), {"x": normal(200, 16, 48)}
    model = optimize_model(model, Settings(memory_budget=budget), Journal()) if budget else model
    predicted = footprint(model, {"x": feed["x"].shape})
    assert not predicted.unknown and not predicted.assumed
    assert predicted.where.bytes == pytest.approx(profile(model, feed, tmp_path)[1], rel=0.2)
    assert sum(value.bytes for value in predicted.values) == predicted.where.bytes <= predicted.peak_bytes
    assert max(point.bytes for point in predicted.timeline) == predicted.where.bytes


def test_the_branch_that_a_cell_keeps_for_nan_does_not_count(tmp_path):
    cell = onnx.load(MODELS.parent / "benchmarks" / "workloads" / "lstm_cell" / "model.onnx")
    model, feed = optimize_model(cell, Settings(), Journal()), {"x": normal(200, 16, 128)}
    predicted = {point.node.split()[0] for point in footprint(model, {"x": feed["x"].shape}).timeline}
    assert "LSTM" in predicted and "Tanh" not in predicted | set(profile(model, feed, tmp_path)[0])


def test_views_cost_nothing_and_a_capture_lives_through_its_loop():
    body = "row = Gather(view, i) next = Add(h, row)"
    before = "big = Exp(x) view = Identity(big) h0 = ReduceSum<keepdims = 0>(x, axes)"
    signature = "(float[T,1024] x, int64 n) => (float[1024] last)"
    model = loop(signature, ["float[1024] h = h0 -> next -> last"], body, before=before, limit="t", axes=[0], t=100)
    found = footprint(model, {"x": (100, 1024)})
    assert found.values[0].name == "big" and found.where.loop == found.loops[0].name
    assert 100 * ROW < found.where.bytes < 105 * ROW and found.output_bytes == ROW
    assert {held.name: held.bytes for held in found.loops[0].pinned} == {"view": 100 * ROW, "h0": ROW}


def test_a_growing_state_is_taken_at_its_last_step():
    states, body = ["float[?,1024] cache = x -> next -> all"], "next = Concat<axis = 0>(cache, x)"
    found = footprint(loop("(float[1,1024] x) => (float[?,1024] all)", states, body, limit="t", t=99))
    assert found.output_bytes == 100 * ROW and not found.unknown


def test_guesses_are_named():
    model = parse("g (float[N] x, float[N] y, float[M] z) => (int64[1,K] at) { s = Add(x, y) at = NonZero(s) }")
    found = footprint(model, {"x": [7]})
    assert (found.shapes["y"], found.assumed, found.unknown) == ([7], ["z"], ["at"])


FORK = """g (float[64,64] x) => (float[64,4096] y) {{ {} {} y = Add(kept, small) }}"""
KEPT, SMALL = "kept = Tile(x, wide)", "huge = Tile(x, wider) small = ReduceMax<axes = [1]>(huge)"


@pytest.mark.parametrize(("parts", "reordered"), [((SMALL, KEPT), True), ((KEPT, SMALL), False)])
def test_what_gives_memory_back_runs_first(parts, reordered, tmp_path):
    model, feed = parse(FORK.format(*parts), wide=[1, 64], wider=[1, 256]), {"x": normal(64, 64)}
    result, journal = optimized(model, [feed], skip=all_but("order"))
    assert ("order" in journal.rewrites_done()) == reordered
    for candidate in (model, result):
        assert [point.node.split()[0] for point in footprint(candidate).timeline] == profile(candidate, feed, tmp_path)[
            0
        ]
    assert profile(result, feed, tmp_path)[0] == ["Tile", "ReduceMax", "Tile", "Add"]


def test_a_result_that_nothing_reads_stays_until_the_end(tmp_path):
    lines = " ".join(f"s{k + 1}, unread{k} = Split(t{k}, sizes) t{k + 1} = Tile(s{k + 1}, many)" for k in range(12))
    model = parse(f"g (float[65536] t0) => (float[?] t12) {{ {lines} }}", sizes=[1024, 64512], many=[64])
    assert footprint(model).where.bytes == pytest.approx(profile(model, {"t0": normal(65536)}, tmp_path)[1], rel=0.2)
