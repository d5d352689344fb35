"""What a release wrote keeps working. Each folder here holds the files of one release, and never changes."""

import json
import pickle
import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxloop
from robust.robust_support import command
from support import assert_close, normal, operators, session

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/record.json"))
FEED = {"x": normal(9, 4), "h0": normal(4)}
loads_library = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the libraries were built for linux-x86_64"
)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


def original_outputs(folder, feed=FEED):
    return session(onnx.load(folder / "original.onnx")).run(None, feed)


def assert_runs_its_kernel(folder, model, library):
    """Without the fallback function, only a kernel from the library lets the model load."""
    model = onnx.load(model)
    assert_close(session(model).run(None, FEED), original_outputs(folder))
    del model.functions[:]
    assert_close(session(model, library).run(None, FEED), original_outputs(folder))


def keys_of(value, path=""):
    """Each key's path, with the type of its value."""
    keys = {(path, float if type(value) is int else type(value))}
    if isinstance(value, dict):
        return keys.union(*(keys_of(item, f"{path}.{key}") for key, item in value.items()))
    return keys.union(*(keys_of(item, path) for item in value)) if isinstance(value, list) else keys


@loads_library
def test_run(folder):
    model, library = folder / "compiled.onnx", folder / "compiled.kernels.so"
    result = onnxloop.run(model, library=library, against=folder / "original.onnx", device="cpu", require_check=True)
    assert result.check.status == "passed" and result.timing.after_ms > 0
    assert_close(onnxloop.prepare(model, library=library, device="cpu")(FEED), original_outputs(folder))


@loads_library
def test_triton(folder):
    onnxloop.triton(folder / "compiled.onnx", folder / "served", library=folder / "compiled.kernels.so")
    library = folder / "served/1/model.kernels.so"
    assert str(library) in (folder / "served/config.pbtxt").read_text()
    assert_runs_its_kernel(folder, folder / "served/1/model.onnx", library)


def test_compile_again(folder):
    result = onnxloop.compile(folder / "compiled.onnx", folder / "again.onnx", require_check=True)
    assert not result.left_out and operators(result.model).keys().isdisjoint({"Loop", "Scan"})
    assert_runs_its_kernel(folder, result.output, result.library_path)


@loads_library
def test_a_pickled_stream_goes_on_from_its_state(folder):
    stream = pickle.loads((folder / "stream.pickle").read_bytes())
    state = stream.state["h0"]
    assert state.any()
    first = stream({"x": FEED["x"][:4]})
    rest = pickle.loads(pickle.dumps(stream))({"x": FEED["x"][4:]})
    assert_close([np.concatenate([*first, *rest])], original_outputs(folder, FEED | {"h0": state})[:1])


def test_the_record_keeps_its_keys(folder):
    stored = json.loads((folder / "record.json").read_text())
    record = json.loads(command("compile", "original.onnx", "-o", "compiled.onnx", "--json", cwd=folder).stdout)
    assert keys_of(stored) - keys_of(record) == set()
    for key in ("format", "command", "status", "source", "output", "read", "before"):
        assert record[key] == stored[key]
    assert Path(record["library_path"]).stem == Path(stored["library_path"]).stem


def test_the_passes_keep_their_names(folder):
    names = (folder / "passes.txt").read_text().strip()
    assert set(names.split(",")) <= onnxloop.list_passes().keys()
    assert onnxloop.compile(folder / "original.onnx", skip=names, check=False).library is None
