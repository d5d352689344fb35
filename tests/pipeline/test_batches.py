"""Gates, exit codes, options from files, several models at once, and interrupts."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxloop
from onnxloop.options import bytes_of
from onnxloop.record import Timing
from onnxloop.verify.check import Checker
from outer_support import floats, install_passes, parse, running_sum


def records(out):
    return [json.loads(line) for line in out.splitlines()]


def files():
    return sorted(path.as_posix() for path in Path().rglob("*") if path.is_file())


@pytest.mark.parametrize(("least", "status"), [(3, 0), (3.1, 4)])
def test_speed_gate(command, monkeypatch, least, status):
    monkeypatch.setattr(Checker, "time", lambda *_: Timing("x", 1, 6.0, 2.0, True))
    got, out, _ = command(f"optimize model.onnx -o out.onnx --require-check --min-speedup {least} --json")
    check, speed = json.loads(out)["gates"]
    assert (got, check["passed"], speed["passed"], speed["value"]) == (status, True, not status, 3)
    assert Path("out.onnx").exists() == (not status)


@pytest.mark.parametrize(
    ("extra", "status", "message"),
    [
        ("--sample long.npz --max-memory 10MB", 0, "is allowed"),
        ("--sample long.npz --max-memory 700kB", 4, "where 700.0 kB is allowed"),  # the output alone is 800 kB
        ("--shape x=100,2 --max-memory 700kB", 0, "is allowed"),
        ("--max-memory 1GB", 4, "give the sizes of x"),
        ("--shape x=100,2 --max-memory 1GB --device cuda", 4, "only memory on the CPU"),
    ],
)
def test_memory_gate(command, extra, status, message):
    np.savez("long.npz", x=floats(100_000, 2))
    got, out, _ = command(f"optimize model.onnx -o out.onnx --no-check {extra}")
    assert (got, Path("out.onnx").exists()) == (status, not status) and message in out


def test_a_size_that_depends_on_data_misses_the_memory_gate():
    model = parse("g (float[2] x, int64[1] n) => (float[?] y) { y = Tile(x, n) }")
    with pytest.raises(onnxloop.RejectedError, match="cannot tell the size of y"):
        onnxloop.inspect(model, portable=True, max_memory="1GB")


def test_a_missed_gate_writes_only_the_report(command):
    for name in ("out.onnx", "out.kernels.so"):
        Path(name).write_text("earlier")
    status, out, err = command(
        "compile model.onnx -o out.onnx --no-check --min-speedup 1 --emit-source c --html r.html"
    )
    assert status == 4 and "Missed --min-speedup" in out and err.endswith("no model was written\n")
    assert files() == ["model.onnx", "out.kernels.so", "out.onnx", "r.html"]
    assert Path("out.onnx").read_text() == Path("out.kernels.so").read_text() == "earlier"


def test_a_check_that_cannot_run_misses_the_gate():
    model = parse("g (float[2] x) => (float[2] y) { y = other.Unknown(x) }")
    with pytest.raises(onnxloop.RejectedError, match="--require-check: ONNX Runtime cannot load") as caught:
        onnxloop.optimize(model, require_check=True)
    assert caught.value.result.status == "gate missed"


def test_kernels_that_were_not_run_miss_the_gate(monkeypatch):
    from onnxloop.kernels.compiler import Compiled

    monkeypatch.setattr("onnxloop.kernels.compiler.compile_model", lambda m, *_: Compiled(m, b"k", ".dll", {}, False))
    with pytest.raises(onnxloop.RejectedError, match="were not run here"):
        onnxloop.compile(running_sum(), require_check=True)


@pytest.mark.parametrize(("extra", "status"), [("", 3), ("--no-check", 5)])
def test_a_fault_that_no_pass_explains_writes_nothing(command, monkeypatch, extra, status):
    install_passes(monkeypatch)
    monkeypatch.setattr("onnxloop.passes.pipeline.optimize_model", lambda *_: 1 / 0)
    got, out, _ = command(f"optimize model.onnx -o out.onnx --json {extra}")
    assert (got, files()) == (status, ["model.onnx"]) and "ZeroDivisionError" in json.loads(out)["error"]


def test_one_failure_does_not_stop_the_rest(command):
    for folder in ("a", "b c", "é"):
        Path(folder).mkdir()
        shutil.copy("model.onnx", folder)
    Path("b c/model.onnx").write_text("damaged")
    status, out, err = command("optimize a/model.onnx 'b c/model.onnx' é/model.onnx -o build --no-check --json")
    assert status == 1 and "1 of 3 models failed" in err and "\x1b" not in out + err
    outcomes = [(record["status"], record["output"]) for record in records(out)]
    assert outcomes == [("ok", "build/a/model.onnx"), ("bad input", None), ("ok", "build/é/model.onnx")]


def test_a_slash_makes_the_output_a_folder(command):
    assert command("convert model.onnx -o build/")[0] == 0 and Path("build/model.onnx").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert model.onnx sub/model.onnx -o sub", "would overwrite a file of sub/model.onnx"),
        ("convert model.onnx model.pb -o build", "would overwrite a file of model.onnx"),
        ("convert model.onnx sub/model.onnx -o out.onnx", "must be a folder"),
        ("inspect model.onnx sub/model.onnx --html r.html", "would overwrite"),
        ("optimize model.onnx -o r.html --html r.html", "is also the output"),
        ("optimize model.onnx -o out.onnx --memory-budget lots", "--memory-budget: expected a size"),
        ("optimize model.onnx -o out.onnx --min-speedup nan", "--min-speedup: expected a number"),
        ("optimize model.onnx -o out.onnx --config absent.toml", "cannot read absent.toml"),
    ],
)
def test_a_bad_plan_is_refused_before_any_work(command, line, message):
    Path("sub").mkdir()
    shutil.copy("model.onnx", "sub")
    status, _, err = command(line)
    assert (status, err.count("\n"), files()) == (1, 1, ["model.onnx", "sub/model.onnx"]) and message in err


def test_options_come_from_the_nearest_pyproject(command, monkeypatch):
    text = """
        [tool.onnxloop]
        check = false
        memory-budget = "1MB"
        skip = ["hoist", "fold"]
        sample = "sample.npz"
        threads = 2
        [tool.onnxloop.optimize]
        memory-budget = "2MB"
        small = true
        [tool.onnxloop.models."model.onnx"]
        set = { h0 = [1, 2.5] }
        shape = { x = ["N", 2] }
        small = false
    """
    Path("pyproject.toml").write_text("\ufeff" + text, newline="\r\n")
    np.savez("sample.npz", x=floats(3, 2))
    Path("sub").mkdir()
    monkeypatch.chdir("sub")
    status, out, err = command("optimize ../model.onnx -o out.onnx --json --skip gates")
    assert status == 0 and "Options from ../pyproject.toml" in err
    assert json.loads(out)["options"] == {
        "check": False,
        "memory_budget": "2MB",
        "skip": "gates",
        "sample": "../sample.npz",
        "small": False,
        "set": {"h0": "[1, 2.5]"},
        "shape": {"x": ["N", 2]},
    }
    assert [value.name for value in onnx.load("out.onnx").graph.input] == ["x"]
    assert json.loads(command("convert ../model.onnx -o out.onnx --json --no-config")[1])["options"] == {}


def test_a_named_file_replaces_the_pyproject(command):
    Path("pyproject.toml").write_text("not TOML")
    Path("options.toml").write_text('json = true\n[wrap]\nslice = ["x"]\nstate = { h = "o" }')
    onnx.save(parse("g (float[2] x, float[2] h) => (float[2] o) { o = Add(x, h) }"), "step.onnx")
    assert json.loads(command("wrap step.onnx -o out.onnx --config options.toml")[1])["after"]["loops"] == 1
    assert command("wrap step.onnx -o out.onnx --no-config")[0] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min-sped-up = 2", "there is no 'min-sped-up'; try min-speedup"),
        ("check = 'no'", "check: expected true or false"),
        ("min-speedup = true", "expected a number"),
        ("set = [1]", "expected NAME=VALUE"),
        ("[convert]\nunroll = true", "convert: there is no 'unroll'"),
        ("models = 3", "expected a table"),
        ("library = 'k.so'", "only --library may name one"),
        ("check =", "is not TOML"),
    ],
)
def test_a_bad_options_file_gives_one_line_and_a_record(command, text, message):
    Path("o.toml").write_text(text)
    status, out, err = command("optimize model.onnx -o out.onnx --config o.toml --json")
    assert (status, err.count("\n"), json.loads(out)["status"]) == (1, 1, "bad input")
    assert "o.toml" in err and message in err


def test_the_memory_budget_reaches_the_passes(command, monkeypatch):
    budgets = []

    def optimize_model(model, settings, journal):
        budgets.append(settings.memory_budget)
        return model

    monkeypatch.setattr("onnxloop.passes.pipeline.optimize_model", optimize_model)
    for extra in ("", "--memory-budget 2MB"):
        command(f"optimize model.onnx -o out.onnx --no-check {extra}")
    assert budgets == [2**26, 2_000_000]


def test_sizes():
    sizes = ["64MB", "64 MiB", "1.5gb", "2k", 100, "100B"]
    assert [bytes_of(size, "") for size in sizes] == [64e6, 2**26, 1.5e9, 2000, 100, 100]


def test_an_unknown_or_missing_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'target'"):
        onnxloop.optimize(running_sum(), target="linux-arm64")
    with pytest.raises(TypeError, match="missing the keyword argument 'wrt'"):
        onnxloop.grad(running_sum())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
@pytest.mark.parametrize(("stop", "word"), [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "terminated")])
def test_an_interrupt_gives_one_line(command, monkeypatch, tmp_path, stop, word):
    Path("out.onnx").write_text("earlier")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    line = [sys.executable, "-m", "onnxloop", "optimize", "model.onnx", "-o", "out.onnx", "--min-speedup", "1"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as child:
        next(line for line in child.stderr if line.startswith("Checking"))
        child.send_signal(stop)
        rest = [line for line in child.stderr if not line.endswith("...\n")]
    assert (child.returncode, rest) == (128 + stop, [f"onnxloop: {word}\n"])
    assert files() == ["model.onnx", "out.onnx"] and Path("out.onnx").read_text() == "earlier"
