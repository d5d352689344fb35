"""Generated CUDA: built by NVRTC for real cards, and run here under emulation through both of the glue's paths."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from emulation import PATHS, emulated
from kernel_support import EXAMPLES, example_feed
from test_loop_kernels import feeds, recurrence

import onnxloop
from support import assert_close, normal, parse, session, usual

pytest.importorskip("nvidia.cu13", reason="needs the cuda extra")


def run(model, inputs, folder, **options):
    result = emulated(model, folder, **options)
    runners, original = [result.session(path) for path in PATHS], session(model)
    for feed in inputs:
        for runner in runners:
            assert_close(runner.run(None, feed), original.run(None, feed))
    return result


def launches_in_a_run(result, feed):
    """Launches and synchronizations, once the weights are packed."""
    runner = result.session("provider")
    runner.run(None, feed)
    return result.counted(lambda: runner.run(None, feed))[:2]


@pytest.mark.parametrize("folder", EXAMPLES, ids=lambda folder: folder.name)
def test_example(tmp_path, folder):
    result = run(onnx.load(folder / "model.onnx"), [feed := example_feed(folder)], tmp_path)
    launches, waits = launches_in_a_run(result, feed)
    assert launches <= 3  # before the loop, the loop, after it
    assert waits <= ("fail(status" in result.source)
    kernel, *others = usual(result.model).node
    assert kernel.domain == "onnxloop" and len(kernel.output) == len(result.model.graph.output)
    assert [node.op_type for node in others] in ([], ["Shape", "Div", "Gather"])  # the test that sizes fit int32


def test_a_fusion_group_is_one_launch_that_does_not_wait(tmp_path):
    model = parse("g (float[B,N] x) => (float[B,N] y) { e = Sin(x) s = Softmax(e) y = Mul(s, x) }")
    result = run(model, [{"x": normal(rows, 70)} for rows in (0, 1, 300)], tmp_path)
    assert launches_in_a_run(result, {"x": normal(9, 70)}) == (1, 0)


@pytest.mark.parametrize(("width", "blocks", "resident"), [(48, 1, True), (288, 3, True), (1184, 19, False)])
def test_large_weights_are_distributed_over_a_block_group(tmp_path, width, blocks, resident):
    model = recurrence("m = MatMul(h, w) s = Mul(m, row) next = Sin(s)", width, w=normal(width, width) / width**0.5)
    result = run(model, feeds(width, sizes=[(0, 1), (1, 2), (4, 2)]), tmp_path)
    assert f"rank = blockIdx.x % {blocks};" in result.source
    assert ("resident_0[term" in result.source) == resident


LINEAR = """g (float[T,5] a, float[T,5] b, float[5] h0) => (float[5] last, float[T,5] all) {
    last, all = Scan<num_scan_inputs=2, body = s (h, p, q) => (next, out) {
        m = Mul(p, h) sum = Add(m, q) next = %s(sum) out = Sin(next) }>(h0, a, b) }"""


def linear_feed(steps):
    return {"a": np.tanh(normal(steps, 5)), "b": normal(steps, 5, seed=1), "h0": normal(5)}


def test_a_linear_recurrence_runs_in_chunks(tmp_path):
    extreme = linear_feed(600)
    extreme["a"][:, 0], extreme["b"][:, 0], extreme["h0"][0] = 1e30, 0, 0  # the factors overflow; the state stays 0
    extreme["a"][:, 1], extreme["h0"][1] = 1e-20, np.inf  # they underflow; the state stays infinite
    extreme["b"][300, 2] = np.nan
    result = run(parse(LINEAR % "Neg"), [*map(linear_feed, (1, 7, 256, 1001)), extreme], tmp_path)
    assert "factors" in result.source
    assert launches_in_a_run(result, extreme) == (1, 0)


def test_any_other_recurrence_does_not(tmp_path):
    assert "factors" not in run(parse(LINEAR % "Tanh"), map(linear_feed, (1, 300)), tmp_path).source


def test_the_library_loads_and_runs_on_a_machine_without_a_gpu(tmp_path):
    folder = EXAMPLES[0]
    result = onnxloop.compile(folder / "model.onnx", tmp_path / "out.onnx", device="cuda", emit_source=tmp_path / "src")
    assert result.check.status == "passed"
    assert re.search(r"__global__ .*launch0", Path(tmp_path, "src", "kernels.cu").read_text())
    feed = example_feed(folder)
    expected = session(onnx.load(folder / "model.onnx")).run(None, feed)
    assert_close(session(onnx.load(result.output), result.library_path).run(None, feed), expected)
