"""The check finds a faulty rewrite, and raises no false alarm."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from outer_support import become, floats, install_passes, parse, running_sum, swap

import onnxloop
from onnxloop import OnnxloopError
from onnxloop.runtime.check import Noise
from onnxloop.runtime.compare import distance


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
    assert result.model.graph == running_sum().graph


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
    assert "ill-conditioned" in result.check.notes[0]


def test_chaos_excuses_only_as_many_elements_as_it_moves():
    chaos, rounding = Noise(distance=5000, strays=30), Noise(distance=3, strays=30)
    assert chaos.explains(1e9, 40)
    assert not chaos.explains(1e9, 300)
    assert not rounding.explains(1e9, 1)


def test_a_script_needs_no_main_guard(tmp_path):
    onnx.save(running_sum(), tmp_path / "model.onnx")
    (tmp_path / "script.py").write_text("import onnxloop\nprint(onnxloop.optimize('model.onnx').check.status)")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "passed\n"


@pytest.mark.parametrize(
    ("got", "expected", "same"),
    [
        (np.float32([100.01, 0]), np.float32([100, 0.01]), True),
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
