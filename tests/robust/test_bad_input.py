"""Each kind of bad input gives one line that names it, and an earlier output stays whole."""

import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from robust_support import COMMAND, command, contents, recurrence, set_entry, with_side_file

import onnxloop
from onnxloop import OnnxloopError
from support import normal, parse, session

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 8192\n"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture
def output(tmp_path):
    """An earlier result of three files, which the test must leave as it is."""
    (folder := tmp_path / "out").mkdir()
    for name in ("out.onnx", "out.onnx.data", "out.kernels.so", "out.kernels.dylib", "out.kernels.dll"):
        (folder / name).write_text(f"earlier {name}")
    before = contents(folder)
    yield folder / "out.onnx"
    assert contents(folder) == before


def refused(message, model, output, **options):
    with pytest.raises(OnnxloopError, match=message) as caught:
        onnxloop.compile(model, output, **options)
    assert "\n" not in str(caught.value)


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


def edited(**fields):
    model = recurrence()
    model.ir_version = fields.get("ir_version", model.ir_version)
    model.opset_import[0].version = fields.get("opset", model.opset_import[0].version)
    return model.SerializeToString()


FILES = {
    "empty.onnx": (b"", "is empty"),
    "empty.pb": (b"", "is empty"),
    "half.onnx": (edited()[:5000], "truncated"),
    "without_opsets.onnx": (edited()[:-6], "truncated"),
    "notes.onnx": (b"hello, world\n", "not an ONNX model"),
    "picture.png": (b"\x89PNG\r\n\x1a\n" + bytes(100), "not an ONNX model"),
    "pointer.onnx": (LFS_POINTER, "Git LFS pointer"),
    "pointer.pb": (b"\xef\xbb\xbf" + LFS_POINTER.replace(b"\n", b"\r\n"), "Git LFS pointer"),
    "model.pt": (zipped(), "PyTorch"),
    "old.pt": (pickle.dumps({}, protocol=2), "PyTorch"),
    "model.h5": (b"\x89HDF\r\n\x1a\n" + bytes(100), "Keras"),
    "page.onnx": (b"\n<!DOCTYPE html><html>", "web page"),
    "new_opset.onnx": (edited(opset=99), r"opset 99, and the installed ONNX Runtime stops at \d\d"),
    "new_format.onnx": (edited(ir_version=99), "IR version 99"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_no_usable_model(name, tmp_path, output):
    content, message = FILES[name]
    (tmp_path / name).write_bytes(content)
    refused(message, tmp_path / name, output)


@pytest.mark.parametrize("check", [False, True])
def test_a_model_that_parses_but_makes_no_sense(check, output):
    model = parse("""g (float[T,2] x) => (float[T,2] y) {
        y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [0, 0],
            body = b (float[2] r) => (float[2] o) { o = Sin(r) }>
    }""")
    refused("not valid ONNX", model, output, check=check)
    model = recurrence()
    model.graph.initializer[0].raw_data += b"more"
    refused("the data of 'u' does not fit", model, output, check=check)


def test_a_folder_and_a_name_that_is_too_long(tmp_path, output):
    refused("is a folder", output.parent, output)
    refused("cannot read|does not exist", tmp_path / ("x" * 5000), output)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "missing"), (b"", "is empty"), (bytes(5000), "truncated"), (LFS_POINTER, "Git LFS")]
)
def test_a_bad_data_file(content, message, tmp_path, output):
    model = with_side_file(tmp_path)
    (tmp_path / "weights.bin").unlink()
    if content is not None:
        (tmp_path / "weights.bin").write_bytes(content)
    refused(rf"weights\.bin.*{message}", model, output)


@pytest.mark.parametrize(("key", "value"), [("offset", -4), ("offset", "x"), ("length", 12), ("location", "a\0b")])
def test_a_bad_reference_to_data(key, value, tmp_path, output):
    set_entry(model := with_side_file(tmp_path), key, value)
    refused("is damaged", model, output)


@pytest.mark.parametrize("location", ["../weights.bin", "{outside}", "#{outside}/../..", "link.bin", "up/weights.bin"])
def test_data_outside_the_folder_is_refused(location, tmp_path, output):
    model, outside = with_side_file(tmp_path / "in"), tmp_path / "weights.bin"
    model.with_name("weights.bin").rename(outside)
    model.with_name("link.bin").symlink_to(outside)
    model.with_name("up").symlink_to(tmp_path)
    set_entry(model, "location", location.format(outside=outside))
    refused("missing" if "#" in location else "outside the model's folder", model, output)


def test_a_download_cache_of_links_is_read(tmp_path):
    blob = with_side_file(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("in.onnx", "weights.bin"):
        (snapshot / name).symlink_to(blob.with_name(name))
    assert onnxloop.convert(snapshot / "in.onnx").model.graph.initializer == recurrence().graph.initializer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": {"nothing": "1"}}, "no input 'nothing'"),
        ({"set": {"h0": "many"}}, "not a value"),
        ({"set": {"h0": "[" * 5000}}, "not a value"),
        ({"set": {"h0": "1,2"}}, "has shape"),
        ({"shape": {"x": [10**30, 32]}}, "at most"),
        ({"shape": {"x": [2**40, 32]}, "set": {"x": "0"}}, "too large"),
        ({"sample": {"y": np.ones(3)}}, "no input 'y'"),
        ({"sample": {"x": np.array(["a"])}}, "must have type"),
        ({"sample": {"x": np.ones((3, 5))}}, "does not run on it"),
        ({"sample": {"x": np.ones(3)}}, "does not run on it"),
        ({"sample": __file__}, r"not a readable \.npz"),
    ],
)
def test_a_wrong_option(options, message, output):
    refused(message, recurrence(), output, **options)


def test_a_failing_compiler(output, tmp_path, monkeypatch):
    (script := tmp_path / "cc.py").write_text("import sys; sys.exit('--version' not in sys.argv and 'error: no luck')")
    monkeypatch.setenv("CC", f"{Path(sys.executable).as_posix()} {script.as_posix()}")
    refused("C compiler .* failed: error: no luck", recurrence(), output, check=False)


def test_a_cache_that_cannot_be_written_costs_one_line(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ONNXLOOP_CACHE", str(tmp_path / "file" / "cache"))
    assert onnxloop.compile(recurrence(), check=False).library
    assert len(caplog.messages) == 1 and "cannot be written" in caplog.messages[0]


@posix_only
@pytest.mark.parametrize("options", [["--no-check"], []])
def test_a_full_disk(options, tmp_path, output):
    import resource

    (scratch := tmp_path / "scratch").mkdir()
    done = command(
        *("optimize", with_side_file(tmp_path), "-o", output, *options),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000)),
        env=os.environ | {"TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "cannot write to" in done.stderr.splitlines()[-1]
    assert not contents(scratch)


@pytest.mark.parametrize("trouble", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("renames", range(5))
def test_trouble_between_two_renames_puts_everything_back(renames, trouble, tmp_path, output, monkeypatch):
    model, replace, calls = with_side_file(tmp_path), Path.replace, iter(range(100))
    onnxloop.compile(model, check=False)  # fills the cache, which renames too

    def failing(path, target):
        if next(calls) == renames:
            raise trouble
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises((OnnxloopError, KeyboardInterrupt)):
        onnxloop.compile(model, output, check=False)


@posix_only
def test_ctrl_c_leaves_no_process_and_no_file(tmp_path, output):
    endless = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]> g (float x) => (float y) {
        yes = Constant<value = bool {1}>()
        y = Loop("", yes, x) <body = b (int64 i, bool c, float s) => (bool d, float t) { d = Identity(c) t = Sin(s) }>
    }""")
    onnx.save(endless, tmp_path / "in.onnx")
    (scratch := tmp_path / "scratch").mkdir()
    process = subprocess.Popen(
        [*COMMAND, "optimize", tmp_path / "in.onnx", "-o", output],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(scratch)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    assert any("Checking" in line for line in process.stderr)
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[1] and process.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    assert not list(scratch.glob("onnxloop-*"))


def test_no_folder_for_temporary_files(tmp_path, output, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    refused("cannot write to the folder for temporary files", recurrence(), output)


@posix_only
def test_what_is_not_a_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    refused("not a regular file", recurrence(), tmp_path / "pipe")
    (tmp_path / "file").touch()
    refused("cannot write", recurrence(), tmp_path / "file" / "out.onnx", check=False)


@pytest.mark.parametrize("source", ["", "graph.toy", "graph"])
def test_a_converters_files_are_never_overwritten(source, tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "entry_points", lambda group: [SimpleNamespace(load=lambda: lambda *_: recurrence())])
    (tmp_path / "variables").mkdir()
    sources = [tmp_path / name for name in ("graph.toy", "graph.params", "variables/shard")]
    for path in sources:
        path.write_text("source")
    for path in sources:
        refused("overwrite the input", tmp_path / source, path)
    for name in ("out.onnx", "out.model") * 2:  # an earlier result may be replaced
        onnxloop.convert(tmp_path / source, tmp_path / name)
    assert {path.read_text() for path in sources} == {"source"}


def test_paths_with_spaces_and_other_letters(tmp_path):
    folder = tmp_path / "mes modèles 模型 [1]"
    model, output = with_side_file(folder, "poids é.bin"), folder / "résultat 1" / "出力 a.onnx"
    (scratch := folder / "tmp é").mkdir()
    np.savez(folder / "données 1.npz", **(feed := {"x": normal(5, 32), "h0": normal(32)}))
    environment = os.environ | {"TMPDIR": str(scratch), "ONNXLOOP_CACHE": str(folder / "cache ü")}
    done = command("compile", model, "-o", output, "--sample", folder / "données 1.npz", env=environment)
    assert done.returncode == 0 and "same results" in done.stdout, done.stderr
    (library,) = output.parent.glob("*.kernels.*")
    expected = session(recurrence()).run(None, feed)[1]
    np.testing.assert_allclose(onnxloop.prepare(output, library=library)(feed)[1], expected, atol=1e-5)
