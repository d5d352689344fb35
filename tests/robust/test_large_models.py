"""Weights that stay on disk, with the sizes scaled down. `benchmarks/large_model.py` has the real size."""

import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from robust_support import contents, recurrence, set_entry, with_side_file

import onnxloop
from onnxloop import OnnxloopError
from onnxloop.io import external
from support import assert_close, normal, operators, parse, session

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "large_model.py"
FEED = {"x": normal(5, 32), "h0": normal(32)}


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(external, "MOST_BYTES_READ_WHOLE", 0)
    monkeypatch.setattr(external, "MOST_BYTES_READ_OF_LARGE", 0)


def assert_right(model, library=None):
    assert_close(session(model, library).run(None, FEED), session(recurrence()).run(None, FEED))


@pytest.mark.parametrize("verb", ["convert", "optimize", "compile"])
def test_the_result_stands_alone_and_the_input_is_untouched(verb, tmp_path):
    model = with_side_file(tmp_path / "in")
    before = contents(model.parent)
    result = getattr(onnxloop, verb)(model, tmp_path / "out.onnx")
    assert contents(model.parent) == before
    assert len(external.on_disk(result.model)) == 2 and result.after.constant_bytes >= 2 * 32 * 32 * 4
    assert verb == "convert" or (result.check.status == "passed" and not result.left_out and result.timing)
    assert verb != "compile" or "Loop" not in operators(result.model)
    model.with_name("weights.bin").unlink()
    assert_right(onnx.load(result.output), result.library_path)


@pytest.mark.parametrize(
    ("verb", "options"), [("grad", {"wrt": "x,w"}), ("wrap", {"slice": "h0"}), ("convert", {"outputs": "h"})]
)
def test_other_verbs_give_what_they_give_in_memory(verb, options, tmp_path):
    getattr(onnxloop, verb)(with_side_file(tmp_path), tmp_path / "out.onnx", **options)
    expected = getattr(onnxloop, verb)(recurrence(), **options).model
    feed = {"x": normal(5, 32), "h0": normal(*[2] * (verb == "wrap"), 32)}
    feed |= {"h.grad": normal(32), "hs.grad": normal(5, 32)} if verb == "grad" else {}
    assert_close(session(onnx.load(tmp_path / "out.onnx")).run(None, feed), session(expected).run(None, feed))


def test_inspect_and_run(tmp_path):
    model = with_side_file(tmp_path)
    assert len(onnxloop.inspect(model, html=tmp_path / "report.html").loops) == 1
    assert onnxloop.run(model, as_is=True, device="cpu").timing


def test_without_an_output_the_result_holds_its_weights(tmp_path):
    assert_right(onnxloop.optimize(with_side_file(tmp_path), check=False).model)


def test_the_smallest_weights_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(external, "MOST_BYTES_READ_OF_LARGE", 5000)
    result = onnxloop.convert(with_side_file(tmp_path), tmp_path / "out.onnx")
    assert len(external.on_disk(result.model)) == 1
    assert_right(onnx.load(result.output))


def test_constant_nodes_in_a_body_and_files_in_subfolders(tmp_path):
    model = recurrence()
    body = model.graph.node[-1].attribute[0].g
    for tensor in model.graph.initializer:
        (tmp_path / tensor.name).mkdir()
        body.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
        onnx.external_data_helper.set_external_data(body.node[0].attribute[0].t, f"{tensor.name}/data")
    model.graph.ClearField("initializer")
    onnx.save(model, tmp_path / "in.onnx")
    result = onnxloop.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert result.check.status == "passed" and not result.left_out
    assert_right(onnx.load(result.output))


@pytest.mark.parametrize(("rows", "fires"), [("", True), ("T,", True), ("T,B,", True), ("T,B,", False)])
def test_a_transposed_weight_is_read_where_it_lies(rows, fires, tmp_path):
    nodes = f"v = Transpose<perm = {[1, 0] if fires else [0, 1]}>(w) y = MatMul(x, v)"
    text = f"g (float[{rows}32] x) => (float[{rows}32] y) {{ {nodes} }}"
    onnx.save(parse(text, w=normal(32, 32)), tmp_path / "in.onnx", save_as_external_data=True)
    result = onnxloop.optimize(tmp_path / "in.onnx")
    assert result.check.status == "passed" and not result.left_out
    assert ("Gemm" in operators(result.model)) == ("Transpose" not in operators(result.model)) == fires


def test_tied_weights_are_written_once(tmp_path):
    set_entry(model := with_side_file(tmp_path), "offset", 0)
    onnxloop.convert(model, tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").stat().st_size == 32 * 32 * 4


def test_a_prepared_model_reads_them_in_place(tmp_path):
    prepared = onnxloop.prepare(with_side_file(tmp_path), device="cpu")
    assert_close(pickle.loads(pickle.dumps(prepared))(FEED), session(recurrence()).run(None, FEED))


def test_a_data_file_that_shrinks_meanwhile(tmp_path):
    model = with_side_file(tmp_path)
    with pytest.raises(OnnxloopError, match="changed while"):
        shrink = lambda _: model.with_name("weights.bin").write_bytes(b"less")  # noqa: E731
        onnxloop.optimize(model, tmp_path / "out.onnx", check=False, progress=shrink)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.skipif(sys.platform != "linux" or not BENCHMARK.exists(), reason="reads /proc")
def test_memory_grows_by_little_more_than_the_weights(tmp_path):
    benchmark, peaks, weights = runpy.run_path(str(BENCHMARK)), [], []
    script = """if True:
        import sys, onnxloop, onnxloop.io.external as external
        external.MOST_BYTES_READ_WHOLE = external.MOST_BYTES_READ_OF_LARGE = 1 << 20
        print(onnxloop.optimize(sys.argv[1], sys.argv[2], sample=sys.argv[3]).check.status)"""
    np.savez(tmp_path / "sample.npz", x=normal(2, 1024))
    for layers in (2, 34):
        model = benchmark["write_model"](tmp_path, layers, 1024)
        arguments = [model, tmp_path / "out.onnx", tmp_path / "sample.npz"]
        peak, text = benchmark["peak_of"]([sys.executable, "-c", script, *arguments])
        assert "passed" in text
        peaks.append(peak)
        weights.append(model.with_name("weights.bin").stat().st_size)
    assert peaks[1] - peaks[0] < 1.5 * (weights[1] - weights[0])
