"""Reading and writing: external data, atomic output, and inputs that are never overwritten."""

import importlib.metadata
import os
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxloop
from onnxloop import OnnxloopError
from onnxloop.io.serializing import serialized
from outer_support import floats, outputs_of, parse, running_sum


def weighted():
    model = parse("g (float[1,32] x) => (float[1,32] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(floats(32, 32), "w"))
    return model


@pytest.fixture
def external(tmp_path):
    onnx.save(weighted(), tmp_path / "in.onnx", save_as_external_data=True, location="weights.onnx.data")
    return tmp_path / "in.onnx"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_external_data_gets_its_own_side_file(external, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    for _ in range(2):  # the second time replaces the side file, and does not append to it
        result = onnxloop.optimize(external, "out.onnx", check=False)
    after = contents(tmp_path)
    assert after.keys() - before.keys() == {"out.onnx", "out.onnx.data"}
    assert before.items() <= after.items() and len(after["out.onnx.data"]) == 32 * 32 * 4
    (tmp_path / "weights.onnx.data").unlink()
    feed = {"x": floats(1, 32)}
    for model in ("out.onnx", result.model):
        np.testing.assert_allclose(outputs_of(model, feed), outputs_of(weighted(), feed), atol=1e-5)


def test_a_model_too_large_for_protobuf_gets_a_side_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", 2000)
    onnxloop.convert(weighted(), tmp_path / "out.onnx")
    assert contents(tmp_path).keys() == {"out.onnx", "out.onnx.data"}


@pytest.mark.parametrize("name", ["in.onnx", "link.onnx", "weights.onnx", "weights.onnx.data"])
def test_the_input_and_its_data_are_never_overwritten(external, tmp_path, name):
    (tmp_path / "link.onnx").symlink_to(external)
    before = contents(tmp_path)
    with pytest.raises(OnnxloopError, match="overwrite the input"):
        onnxloop.convert(external, tmp_path / name)
    assert contents(tmp_path) == before


def test_a_failed_write_leaves_the_old_output(tmp_path, monkeypatch):
    def fill_the_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "out.onnx").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(OnnxloopError, match="No space left"):
        onnxloop.convert(running_sum(), tmp_path / "out.onnx")
    assert contents(tmp_path) == {"out.onnx": b"old"}


def test_a_stale_library_goes_when_nothing_is_compiled(tmp_path):
    library = onnxloop.compile(running_sum(), tmp_path / "out.onnx", check=False).library_path
    assert library.exists()
    result = onnxloop.compile(running_sum(), tmp_path / "out.onnx", check=False, skip="kernels")
    assert result.library_path is None and contents(tmp_path).keys() == {"out.onnx"}


def test_missing_and_unloaded_external_data(external, tmp_path):
    with pytest.raises(OnnxloopError, match="not loaded"):
        onnxloop.convert(onnx.load(external, load_external_data=False))
    (tmp_path / "weights.onnx.data").unlink()
    with pytest.raises(OnnxloopError, match=r"weights\.onnx\.data., which is missing"):
        onnxloop.convert(external)


def test_other_formats_go_to_the_converter_that_takes_them(tmp_path, monkeypatch):
    def converter(path, outputs, signature, pins, shapes):
        return running_sum() if path.suffix == ".toy" else None

    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [SimpleNamespace(load=lambda: converter)])
    for name in ("model.toy", "model.txt"):
        (tmp_path / name).write_text("not protobuf")
    assert onnxloop.convert(tmp_path / "model.toy").model == running_sum()
    with pytest.raises(OnnxloopError, match="no installed converter"):
        onnxloop.convert(tmp_path / "model.txt")


def test_a_model_written_in_pieces_has_the_bytes_that_protobuf_gives():
    model = running_sum()
    model.graph.initializer.extend(onnx.numpy_helper.from_array(floats(n), f"w{n}") for n in (0, 29, 32, 5000))
    model.doc_string, model.graph.doc_string = "before the graph", "after the weights"
    onnx.helper.set_model_props(model, {"after": "the graph"})
    assert b"".join(serialized(model)) == model.SerializeToString()
    model.graph.MergeFromString(b"\xf8\x07\x01")  # a field of a later ONNX
    assert b"".join(serialized(model)) == model.SerializeToString()
