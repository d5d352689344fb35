"""The check finds a faulty rewrite, and raises no false alarm."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxloop
from onnxloop import OnnxloopError
from onnxloop.kernels.build.targets import host_target
from onnxloop.verify.compare import Noise, distance
from onnxloop.verify.runner import Runner
from outer_support import become, floats, install_passes, parse, running_sum, swap
from support import assert_close, operators


def left_out(result):
    return [fault.rewrite for fault in result.left_out]


def mark(model):
    model.doc_string = "marked"


def explode(model):
    raise KeyError("lost")


def test_a_right_result_passes_and_is_timed():
    result = onnxloop.optimize(running_sum())
    assert (result.check.status, result.check.notes, result.left_out) == ("passed", [], [])
    assert result.check.probes >= 5
    assert result.timing.before_ms > 0 and result.timing.after_ms > 0


def test_only_the_faulty_rewrites_are_left_out(monkeypatch):
    install_passes(monkeypatch, first=swap("Add", "Sub"), good=mark, raises=explode, last=swap("Tanh", "Sin"))
    result = onnxloop.optimize(running_sum())
    assert left_out(result) == ["first", "raises", "last"]
    assert "output 'h' is off by" in result.left_out[0].reason
    assert "KeyError" in result.left_out[1].reason
    assert (result.check.status, result.model.doc_string) == ("passed", "marked")
    assert operators(result.model) == operators(running_sum())


def test_without_the_check_nothing_is_hidden(monkeypatch):
    install_passes(monkeypatch, raises=explode)
    with pytest.raises(KeyError):
        onnxloop.optimize(running_sum(), check=False)


def test_a_fault_in_no_pass_leaves_the_model_unchanged(monkeypatch):
    install_passes(monkeypatch, good=mark)
    monkeypatch.setattr("onnxloop.passes.pipeline.optimize_model", lambda model, *_: explode(model))
    result = onnxloop.optimize(running_sum())
    assert (left_out(result), result.model) == (["all"], running_sum())


def test_a_result_that_fails_only_at_zero_steps_is_caught(monkeypatch):
    scan = parse("""
        g (float[T,2] x, float[2] h0) => (float[2] h, float[T,2] hs) {
            h, hs = Scan(h0, x) <num_scan_inputs = 1, body = b (float[2] s, float[2] xi) => (float[2] so, float[2] o) {
                so = Add(s, xi)
                o = Tanh(so)
            }>
        }""")
    install_passes(monkeypatch, to_scan=become(scan))
    (fault,) = onnxloop.optimize(running_sum()).left_out
    assert fault.rewrite == "to_scan" and "x[0,2]" in fault.reason


def test_a_result_that_is_not_valid_onnx_is_caught(monkeypatch):
    install_passes(monkeypatch, shuffles=lambda model: model.graph.node.reverse())
    assert "not valid ONNX" in onnxloop.optimize(running_sum()).left_out[0].reason


def test_an_unknown_operator_means_not_checked():
    result = onnxloop.optimize(parse("g (float[2] x) => (float[2] y) { y = other.Tick(x) }"))
    assert result.check.status == "not checked" and "Tick" in result.check.reason
    assert result.timing is None


def test_an_invalid_model_is_the_users_error():
    with pytest.raises(OnnxloopError, match="not valid ONNX"):
        onnxloop.optimize(parse("g (float[2] x) => (float[2] y) { y = Add(x) }"))


PICKY = "g (float[N] x) => (float[7,11] y) <int64[2] shape = {7, 11}> { r = Reshape(x, shape) y = Tanh(r) }"


def test_a_sample_serves_where_no_input_is_found(monkeypatch, tmp_path):
    install_passes(monkeypatch, wrong=swap("Tanh", "Sin"))
    assert "--sample" in onnxloop.optimize(parse(PICKY)).check.reason
    np.savez(tmp_path / "data.npz", **{"in:x": np.ones(77), "out:y": np.zeros(1)})
    result = onnxloop.optimize(parse(PICKY), sample=tmp_path / "data.npz")
    assert (left_out(result), result.timing.inputs) == (["wrong"], "x[77]")


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"z": floats(77)}, "no input 'z'"),
        ({"x": floats(5)}, "does not run on it"),
        ({"x": floats(7, 11)}, "does not run on it"),
        ({"x": np.array(["a"])}, "must have type float32"),
        (__file__, "not a readable .npz"),
    ],
)
def test_a_bad_sample_is_refused(sample, message):
    with pytest.raises(OnnxloopError, match=message):
        onnxloop.optimize(parse(PICKY), sample=sample)


def test_random_outputs_raise_no_alarm_and_the_others_are_still_compared(monkeypatch):
    install_passes(monkeypatch, good=mark, wrong=swap("Tanh", "Sin"))
    model = parse("g (float[N] x) => (float[N] r, float[N] y) { r = RandomNormalLike(x) y = Tanh(x) }")
    result = onnxloop.optimize(model)
    assert left_out(result) == ["wrong"]
    assert result.check.notes == ["output 'r' is random: its values were not compared"]


def logistic_map(product):
    return parse(f"""
        g (int64 n, float[8] x) => (float[8] y) <bool yes = {{1}}, float rate = {{3.9}}, float one = {{1}}> {{
            start = Sigmoid(x)
            y = Loop(n, yes, start) <body = b (int64 i, bool c, float[8] s) => (bool co, float[8] so) {{
                co = Identity(c)
                rest = Sub(one, s)
                {product}
            }}>
        }}""")


def test_chaos_excuses_rounding_but_not_a_fault(monkeypatch):
    regrouped = logistic_map("p = Mul(s, rest) so = Mul(rate, p)")
    install_passes(monkeypatch, regroups=become(regrouped), wrong=swap("Sigmoid", "HardSigmoid"))
    result = onnxloop.optimize(logistic_map("p = Mul(rate, s) so = Mul(p, rest)"))
    assert left_out(result) == ["wrong"]
    (note,) = result.check.notes
    assert re.search(r"ill-conditioned: it is off by \d.* moves the original by \d", note)


def test_chaos_excuses_only_as_many_elements_as_it_moves():
    chaos, rounding = Noise(distance=5000, strays=30), Noise(distance=3, strays=30)
    assert chaos.explains(np.full(40, 1e9)) and rounding.explains(np.full(40, 5))
    assert not chaos.explains(np.full(300, 1e9)) and not rounding.explains(np.full(300, 5))
    assert not rounding.explains(np.array([1e9])) and not chaos.explains(np.array([np.inf]))


@pytest.mark.parametrize("masked", [1, 50, 99])
@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_mask_widens_no_tolerance(mask, masked):
    x, added = floats(100), np.float32([mask] * masked + [0] * (100 - masked))
    right, wrong = np.tanh(x) + added, np.float32(1.01) * np.tanh(x) + added
    assert distance(np.nextafter(right, np.float32(0)), right) <= 1 < distance(wrong, right)
    with pytest.raises(AssertionError):
        assert_close([wrong], [right])


def test_a_fault_beside_a_mask_is_found(monkeypatch):
    text = "g (float[N,2] x) => (float[N,2] y) <float[2] mask = {0, -1e9}> { t = Tanh(x) y = Add(t, mask) }"
    install_passes(monkeypatch, wrong=swap("Tanh", "Sin"))
    assert left_out(onnxloop.optimize(parse(text))) == ["wrong"]


@pytest.mark.parametrize(
    "body",
    [
        "y = RandomNormalLike(x)",
        "y = Slice(x, zero, zero)",
        "nought = Sub(x, x) y = Div(nought, nought)",
    ],
)
def test_without_a_value_to_compare_nothing_is_checked(body):
    check = onnxloop.optimize(parse(f"g (float[N] x) => (float[M] y) <int64[1] zero = {{0}}> {{ {body} }}")).check
    assert check.status == "not checked" and "no value was compared" in check.reason


NOISY = """g (float[N] x, float[2] scales) => (float[N] y) {
    loudness, gain = Split <num_outputs = 2> (scales)
    draw = RandomNormalLike(x) noise = Mul(draw, loudness)
    t = Tanh(x) signal = Mul(t, gain) y = Add(signal, noise)
}"""


@pytest.mark.parametrize("sample", [None, {"scales": [0, 1]}, {"scales": [0.6, 1]}])
def test_a_random_output_is_compared_where_it_is_repeatable(monkeypatch, sample):
    install_passes(monkeypatch, good=mark, wrong=swap("Tanh", "Sin"))
    result = onnxloop.optimize(parse(NOISY), sample=sample)
    assert (left_out(result), result.check.status) == (["wrong"], "passed")


def test_an_output_that_repeats_by_luck_raises_no_alarm(monkeypatch):
    install_passes(monkeypatch, good=mark)
    monkeypatch.setattr("onnxloop.verify.probes.MOST_REPEATS", 0)
    model = parse("g (float[N] x) => (float y) <float p = {0.5}> { u = RandomUniformLike(p) y = Round(u) }")
    assert not onnxloop.optimize(model).left_out


def test_a_sample_for_a_model_that_does_not_load_is_refused():
    with pytest.raises(OnnxloopError, match=r"--sample: .* cannot load .*Tick"):
        onnxloop.optimize(parse("g (float[2] x) => (float[2] y) { y = other.Tick(x) }"), sample={"x": floats(2)})


def spoil(monkeypatch, wrong):
    """Add 1 to the outputs of each program for which `wrong` holds."""
    run = Runner.run

    def spoilt(runner, program, feed, timeout):
        outputs, seconds = run(runner, program, feed, timeout)
        return [output + wrong(program) for output in outputs], seconds

    monkeypatch.setattr(Runner, "run", spoilt)


@pytest.mark.parametrize("threads", [1, 2])
def test_kernels_run_on_two_threads_and_in_the_narrowest_variant(monkeypatch, threads):
    narrowest = host_target().variants[-1].name
    spoil(monkeypatch, lambda program: (getattr(program, "variant", ""), program.threads) == (narrowest, threads))
    (fault,) = onnxloop.compile(running_sum()).left_out
    assert fault.rewrite == "kernels" and f"with its library in {narrowest}" in fault.reason


def test_a_portable_result_runs_on_two_threads(monkeypatch):
    install_passes(monkeypatch, races=mark)
    spoil(monkeypatch, lambda program: program.threads == 2 and onnx.load(program.path).doc_string == "marked")
    (fault,) = onnxloop.optimize(running_sum()).left_out
    assert fault.rewrite == "races" and "on 2 threads" in fault.reason


def test_a_script_needs_no_main_guard(tmp_path):
    onnx.save(running_sum(), tmp_path / "model.onnx")
    (tmp_path / "script.py").write_text("import onnxloop\nprint(onnxloop.optimize('model.onnx').check.status)")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "passed\n"


@pytest.mark.parametrize(
    ("got", "expected", "same"),
    [
        (np.float32([10.001, 9, 0]), np.float32([10, 9, 0.001]), True),
        (np.float32([100, 0]), np.float32([100, 0.01]), False),
        (np.float32([5, -1e9]), np.float32([0, -1e9]), False),
        (np.float32([100.03, 0]), np.float32([100, 0]), False),
        (np.float64([1 + 1e-8]), np.float64([1]), False),
        (np.float32([np.nan, np.inf]), np.float32([np.nan, np.inf]), True),
        (np.float32([np.nan]), np.float32([1]), False),
        (np.float32([-np.inf]), np.float32([np.inf]), False),
        (np.float32([1]), np.float64([1]), False),
        (np.int64([100001]), np.int64([100000]), False),
        (np.zeros((0, 3)), np.zeros((0, 0)), True),
        (np.zeros((1, 3)), np.zeros((0, 3)), False),
        ([np.ones(2)], [np.ones(2), np.ones(2)], False),
        ([{"a": 0.5}], [{"a": 0.50001}], True),
        (None, np.ones(1), False),
        (None, None, True),
    ],
)
def test_distance(got, expected, same):
    assert (distance(got, expected) <= 1) == same
