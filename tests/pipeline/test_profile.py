"""What `inspect` leads with. No test depends on a measured time: those that need times make them up."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from doc_examples import recurrent_model

import onnxloop
from onnxloop.record import Breakdown, Profile
from onnxloop.report.breakdown import Spent, breakdown, discounted
from onnxloop.report.estimate import expect_kernels
from onnxloop.report.obstacles import obstacles, original_name
from onnxloop.runtime.profile import Calls, Site, Trace
from onnxloop.runtime.session import Program
from onnxloop.verify.inputs import describe
from onnxloop.verify.runner import Runner
from outer_support import floats, parse, running_sum

KERNEL = "kernel_0123456789abcdef"
LOOP = (Site("steps", "Loop"),)


def calls(operator, shape, number=1, microseconds=0, within=(), name="node", out=None):
    return Calls(Site(name, operator), within, number, microseconds, (shape,), (out or shape,))


def profile_of(model, feed, folder, most_seconds=60):
    onnx.save(model, folder / "m.onnx")
    with Runner() as runner:
        return runner.start_profile(Program(folder / "m.onnx", optimized=False), feed, most_seconds, 0)(60)


def test_each_call_is_found_in_its_loop_whatever_the_names(tmp_path):
    model = running_sum()
    model.graph.node[-1].name = 'a "loop" \\ é'
    trace = profile_of(model, {"x": floats(7, 2), "h0": floats(2)}, tmp_path)
    found = {(each.site.operator, len(each.within), each.number, each.outputs) for each in trace.calls}
    assert trace.whole and found >= {("Shape", 0, 1, ((2,),)), ("Gather", 0, 1, ((),)), ("Tanh", 1, 7, ((2,),))}


def test_the_profile_of_an_endless_loop_ends(tmp_path):
    model = parse("""g (int64 n, float x) => (float y) { y = Loop(n, , x)
        <body = b (int64 i, bool c, float s) => (bool d, float t) { d = Identity(c) t = Sin(s) }> }""")
    trace = profile_of(model, {"n": np.array(2**62), "x": np.array(1, np.float32)}, tmp_path, most_seconds=0.05)
    assert not trace.whole and any(each.site.operator == "Sin" and each.within for each in trace.calls)


def test_the_profilers_own_cost_is_taken_from_the_small_operators():
    small, large = calls("Add", (8,), 1000, 5, LOOP), calls("MatMul", (512, 512), 1, 3004)
    side = breakdown(discounted(Trace([small, large], whole=True), 4), 0, True)
    assert (side.loops_ms, side.products_ms, side.others_ms) == pytest.approx((1, 3, 0), abs=0.01)


@pytest.mark.parametrize(
    ("each", "ms", "least", "most"),
    [
        (calls("Add", (8,), 1000, name=f"{KERNEL}_v", within=(Site(KERNEL, "Loop"),)), 1, 10, 1000),
        (calls("MatMul", (1, 4096), 10, name=f"{KERNEL}_v"), 30, 0.99, 1.01),  # it waits for its weights
        (calls("Add", (8,), 1000, within=LOOP), 1, 0.99, 1.01),  # it is in no kernel
    ],
)
def test_only_what_a_kernel_saves_is_expected(each, ms, least, most):
    outside, kernels_ms = expect_kernels([Spent(each, ms)], parse("g () => (float y) { [node] y = Add(a, b) }"), 1)
    assert least < ms / (kernels_ms + sum(spent.ms for spent in outside)) < most


def test_obstacles_are_ranked_by_time():
    spent = [Spent(calls("Det", (3, 3)), 1), Spent(calls("MatMul", (512, 512)), 5), Spent(calls("Det", (3, 3)), 2)]
    found = obstacles(spent, [], {"Det": "kernels have no Det"})
    assert [(each.operator, each.ms) for each in found] == [("MatMul", 5), ("Det", 3)]
    assert found[1].reason == "kernels have no Det"


def test_a_copy_of_a_loop_goes_by_its_originals_name():
    names = ["time_2", "time/blocks_1", "Loop_1_3", "other_1"]
    assert [original_name(name, {"time", "Loop_1"}) for name in names] == ["time", "time", "Loop_1", "other_1"]


def test_inspect_fits_a_screen_and_builds_no_library(command, monkeypatch):
    monkeypatch.setattr("onnxloop.kernels.compiler.build_library", None)
    status, out, _ = command("inspect model.onnx")
    assert status == 0 and out.startswith("Time ") and out.count("\n") < 24
    assert "Expect " in out and "T steps of 4 operators; runs in a kernel" in out and "carries" not in out
    profile = json.loads(command("inspect model.onnx --json")[1])["profile"]
    assert profile["before"]["loops_ms"] > 0 == profile["after"]["loops_ms"] < profile["after"]["kernels_ms"]


def test_the_unknown_operator_is_blamed_and_not_what_it_unsettles():
    model = parse("""g (int64 n, float[4] x) => (float[4] y) { [steps] y = Loop(n, , x)
        <body = b (int64 i, bool c, float[4] s) => (bool d, float[4] t) {
            d = Identity(c) a = Neg(s) t = com.microsoft.Gelu(a) }> }""")
    model.opset_import.add(domain="com.microsoft", version=1)
    found = onnxloop.inspect(model, memory=False).profile.obstacles
    assert any(each.loop == "steps" and "kernels have no Gelu" in each.reason for each in found)


def test_a_model_that_does_not_run_is_still_described():
    result = onnxloop.inspect(parse("g (float[2] x) => (float[2] y) { y = other.Custom(x) }"))
    assert result.profile.speedup is None and "cannot load" in result.profile.reason


@pytest.mark.parametrize(("after", "advised"), [(1, True), (9.5, False)])
def test_the_next_command_has_the_options_and_works(command, monkeypatch, after, advised):
    sides = (Breakdown(ms, ms, 0, 0, 0, {}, True) for ms in (10, after))
    monkeypatch.setattr("onnxloop.driver.profiling.Forecast.result", lambda *_: Profile("", *sides))
    Path("model.onnx").rename("my $model.onnx")
    out = command("inspect 'my $model.onnx' --portable --set h0=1,2 --shape x=T,2 --outputs hs --skip hoist")[1]
    lines = [line.partition("onnxloop ")[2] for line in out.splitlines() if line.startswith("Next")]
    assert len(lines) == advised != ("next to no gain" in out)
    for line in lines:
        assert "--skip hoist" in line and command(f"{line} --no-check")[0] == 0
        graph = onnx.load("my $model.fast.onnx").graph
        assert [value.name for value in (*graph.input, *graph.output)] == ["x", "hs"]


@pytest.mark.parametrize(
    ("interface", "wiring"),
    [
        ("(float[4] h, float[4] x) => (float[4] y, float[4] h_next)", "--slice x --state h=h_next"),
        ("(float[4] x, float[2,4] h) => (float[4] y, float[?,?] stack)", "--slice x --state h=stack"),
        ("(float[4] x, float[4] h) => (float[4] y)", None),
    ],
)
def test_a_one_step_model_gets_its_wrap_command(interface, wiring):
    state = "stack" if "stack" in interface else "h_next"
    result = onnxloop.inspect(parse(f"g {interface} {{ y = Sin(x) {state} = Add(x, h) }}"), portable=True)
    found = [each.command.partition(".onnx ")[2] for each in result.advice if " wrap " in each.command]
    assert found == ([wiring] if wiring else [])


@pytest.mark.parametrize(("name", "flags"), [("model", []), ("model_q4", ["--set", "variant=q4"])])
def test_one_file_of_a_decoder_names_its_folder(tmp_path, name, flags):
    model = parse('g (float[B,4] x, float[B,4] "past_key_values.0.key") => (float[B,4] y) { y = Sin(x) }')
    (folder := tmp_path / "onnx").mkdir()
    (tmp_path / "generation_config.json").write_text("{}")
    onnx.save(model, folder / f"{name}.onnx")
    (advice,) = onnxloop.inspect(folder / f"{name}.onnx").advice
    words = shlex.split(advice.command)
    assert (words[1:3], words[5:]) == (["compile", str(folder)], flags) and "once" not in advice.reason


def test_sixty_caches_fit_one_line():
    caches = {f"past.{layer}.{kind}": np.zeros((1, 3, 5)) for layer in range(30) for kind in ("key", "value")}
    assert describe({"x": np.zeros(2)} | caches) == "x[2] 60 x past.*[1,3,5]"


def test_compile_says_where_the_time_now_goes_and_how_far_it_is(command, tmp_path):
    assert "The time now goes to " in command("compile model.onnx -o out.onnx")[1]
    stages = []
    result = onnxloop.compile(recurrent_model(), html=tmp_path / "r.html", progress=stages.append)
    assert result.profile.speedup == pytest.approx(result.timing.speedup) and result.profile.after.kernels_ms
    assert "Where the time goes" in (tmp_path / "r.html").read_text()
    for start in ("Rewriting: stage 3 of", "Making kernels: 1", "Building", "Checking against the original: 2 of"):
        assert any(stage.startswith(start) for stage in stages)


def test_the_cost_of_new_memory_is_not_taken_from_the_products():
    wide, large = calls("Add", (2048, 2048), 1, 30_000), calls("MatMul", (512, 512), 1, 3000)
    side = breakdown(discounted(Trace([wide, large], whole=True), 13), 0, True)
    assert (side.products_ms, side.others_ms) == pytest.approx((3, 10), abs=0.02)
