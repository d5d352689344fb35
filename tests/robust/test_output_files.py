"""A model and its side files belong together at every moment, under any name and in any encoding."""

import ast
import itertools
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from robust_support import command, contents, recurrence, with_side_file

import onnxloop
from onnxloop import OnnxloopError
from support import normal

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def compile_to(output, seed, side_file=True, **options):
    source = with_side_file(output.parent.parent / f"in{seed}", seed=seed) if side_file else recurrence(seed)
    return onnxloop.compile(source, output, check=False, **options)


@pytest.mark.parametrize("fails_at", [None, *range(6)])
@pytest.mark.parametrize("options", [{}, {"side_file": False, "skip": "kernels"}])
def test_a_kill_at_any_moment_leaves_no_model_beside_other_files(options, fails_at, tmp_path, monkeypatch):
    """A kill leaves what is there after some rename, perhaps one that was putting the earlier files back."""
    compile_to(output := tmp_path / "out" / "m.onnx", 0)
    compile_to(tmp_path / "new" / "m.onnx", 5, **options)
    old, new = visible(output.parent), visible(tmp_path / "new")
    moments, replace, calls = [], Path.replace, itertools.count()

    def watched(path, target):
        if next(calls) == fails_at:
            raise OSError(5, "Input/output error")
        replace(path, target)
        moments.append((visible(output.parent), set(contents(output.parent).values())))

    monkeypatch.setattr(Path, "replace", watched)
    try:
        compile_to(output, 5, **options)
        assert moments and contents(output.parent).keys() == {output.with_name(name) for name in new}
    except OnnxloopError:
        assert visible(output.parent) == old
    for files, kept in moments:
        assert files in (old, new) or output.name not in files
        assert kept.issuperset(old.values())


def test_earlier_files_that_cannot_go_back_are_kept(tmp_path, monkeypatch):
    compile_to(output := tmp_path / "out" / "m.onnx", 0)
    old, replace, calls = visible(output.parent), Path.replace, itertools.count()

    def failing(path, target):
        if next(calls) >= 3:
            raise OSError(5, "Input/output error")
        replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(OnnxloopError):
        compile_to(output, 5)
    assert [visible(folder) for folder in output.parent.glob(".onnxloop-earlier-*")] == [old]


def test_weights_with_no_model_of_that_name_stay(tmp_path):
    compile_to(output := tmp_path / "out" / "m.onnx", 0)
    renamed = output.rename(output.with_name("kept.onnx"))
    assert onnxloop.convert(recurrence(), output).written == [output]
    assert onnx.load(renamed).graph.initializer


def test_outputs_that_differ_in_their_ending_share_no_file(tmp_path):
    written = [
        compile_to(tmp_path / "out" / name, seed).written for seed, name in enumerate(["m.v1", "m.v2", "m.onnx"])
    ]
    suffix = written[0][-1].suffix
    assert [[path.name for path in paths] for paths in written] == [
        ["m.v1", "m.v1.data", f"m.v1.kernels{suffix}"],
        ["m.v2", "m.v2.data", f"m.v2.kernels{suffix}"],
        ["m.onnx", "m.onnx.data", f"m.kernels{suffix}"],
    ]


def test_the_sample_is_not_overwritten(tmp_path):
    np.savez(sample := tmp_path / "sample.npz", x=normal(3, 32))
    with pytest.raises(OnnxloopError, match="overwrite the input"):
        onnxloop.optimize(recurrence(), sample, sample=sample)


@linux_only
@pytest.mark.parametrize("name", ["m.onnx", './it\'s "a\\n" [b] :smile: 模型\t.onnx', "sub/m.onnx"])
def test_the_loading_line_works_as_printed(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(recurrence(), "in.onnx")
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "COLUMNS": "20"}
    printed = command("compile", "in.onnx", "-o", name, "--no-check", env=environment).stdout
    (argument,) = re.findall(r"register_custom_ops_library\((.*)\)", printed)
    onnxruntime.SessionOptions().register_custom_ops_library(ast.literal_eval(argument))


@linux_only
@pytest.mark.parametrize("locale", [{"PYTHONIOENCODING": "cp1252"}, {"LC_ALL": "C", "PYTHONUTF8": "0"}])
@pytest.mark.parametrize(
    "line", ["inspect --html 頁.html", "compile -o 出力.onnx --emit-source 源", "triton -o 棚/模型", "run --set 無=0"]
)
def test_output_that_cannot_encode_a_name(line, locale, tmp_path):
    model = recurrence()
    model.graph.node[-1].name = "ループ"
    onnx.save(model, tmp_path / "模型.onnx")
    done = command(*line.split(), "模型.onnx", cwd=tmp_path, env=os.environ | locale, errors="replace")
    assert "Traceback" not in done.stderr and done.returncode == line.startswith("run"), done.stderr
    assert ascii("ループ").strip("'") in done.stdout or not line.startswith("inspect")


@linux_only
def test_a_file_name_that_is_not_utf8(tmp_path):
    source = shutil.copy(with_side_file(tmp_path), tmp_path / os.fsdecode(b"caf\xe9.onnx"))
    assert onnxloop.optimize(source, tmp_path / "out.onnx", html=tmp_path / "page.html").check.status == "passed"
    with pytest.raises(OnnxloopError, match="not UTF-8"):
        onnxloop.convert(source, tmp_path / os.fsdecode(b"th\xe9.onnx"))
