"""The search for valid inputs, and the child process that it runs in."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxloop.runtime.session import Program
from onnxloop.verify.check import Checker
from onnxloop.verify.runner import RunError, Runner
from onnxloop.verify.worker import Stopwatch
from outer_support import floats, parse, running_sum


def feeds_for(model, sample=None):
    with Checker(parse(model) if isinstance(model, str) else model, sample or {}) as checker:
        return [probe.feed for probe in checker.probes]


def test_lengths_include_zero_one_and_long():
    lengths = {len(feed["x"]) for feed in feeds_for(running_sum())}
    assert lengths >= {0, 1, 3, 67}


def test_a_sample_comes_first_and_is_cut_to_other_lengths():
    x = floats(5, 2)
    feeds = feeds_for(running_sum(), {"x": x})
    np.testing.assert_array_equal(feeds[0]["x"], x)
    assert any(np.array_equal(feed["x"], x[:1]) for feed in feeds)


def test_unnamed_dimensions_that_must_agree_vary_together():
    feeds = feeds_for("g (float[?,?] a, float[?,?] b) => (float[?,?] y) { y = Add(a, b) }")
    assert any(feed["a"].shape == feed["b"].shape == (67, 2) for feed in feeds)


def test_a_minimum_size_is_found():
    feeds = feeds_for("g (float[B,1,N] x) => (float[B,1,?] y) { y = MaxPool <kernel_shape = [400]> (x) }")
    assert feeds[0]["x"].shape[2] >= 400


def decoder(total):
    return f"""g (float[B,new] x, float[B,past] cache, float[B,"{total}"] mask) => (float[?,?] y) {{
        all = Concat <axis = 1> (cache, x) pair = Concat <axis = 0> (all, mask) y = Tanh(pair)
    }}"""


def test_a_dimension_follows_the_formula_that_names_it():
    lengths = {(feed["cache"].shape[1], feed["x"].shape[1]) for feed in feeds_for(decoder("past + new"))}
    assert {0, 1, 67} <= {past for past, _ in lengths} and {1, 67} <= {new for _, new in lengths}


@pytest.mark.parametrize("total", ["total", "past + 1", "past - new * 100", "past / 0", "exit(1) + 1"])
def test_a_total_length_is_found_whatever_it_is_called(total):
    assert feeds_for(decoder(total))


def test_a_sample_may_break_its_names():
    model = 'g (float[N] a, float[N] b, float["N + 1"] c) => (float[?] y) { y = Concat <axis = 0> (a, b, c) }'
    first, *others = feeds_for(model, {"a": floats(4), "b": floats(0), "c": floats(9)})
    assert others and [len(value) for value in first.values()] == [4, 0, 9]


def test_the_time_of_one_thread_leaves_out_waiting(monkeypatch):
    monkeypatch.setattr("time.thread_time", iter([1, 4, 10, 12]).__next__)
    watch, program = Stopwatch(list), Program(Path())
    watch(), watch()
    assert watch.reading(program, elapsed=9) == (9 if sys.platform == "win32" else 2)
    assert watch.reading(replace(program, threads=2), elapsed=9) == 9


def test_an_integer_takes_the_values_that_it_is_compared_with():
    feeds = feeds_for("g (int64 rate) => (bool y) <int64 usual = {16000}> { y = Equal(rate, usual) }")
    assert {0, 1, 16000} <= {int(feed["rate"]) for feed in feeds}


def test_divisors_and_logarithms_get_values_that_they_can_take():
    assert feeds_for("g (int32[64] a) => (int32[64] y) { y = Div(a, a) }")[0]["a"].all()
    assert (feeds_for("g (float[64] x) => (float[64] y) { y = Log(x) }")[0]["x"] > 0).all()


def test_flags_optionals_defaults_and_sequences_vary():
    feeds = feeds_for("""
        g (bool flag, optional(float[2]) maybe, seq(float[N]) xs, float[1] w = {1})
            => (bool a, bool b, int64 n, float[1] v) {
            a = Not(flag) b = OptionalHasElement(maybe) n = SequenceLength(xs) v = Neg(w)
        }""")
    assert {bool(feed["flag"]) for feed in feeds} == {True, False}
    assert {"maybe" in feed for feed in feeds} == {"w" in feed for feed in feeds} == {True, False}
    assert len({len(feed["xs"]) for feed in feeds}) > 2


def test_an_endless_loop_and_a_crash_are_only_errors(tmp_path):
    endless = parse("""
        g (bool go, float x) => (float y) {
            y = Loop("", go, x) <body = b (int64 i, bool c, float s) => (bool co, float so) {
                co = Identity(c) so = Neg(s)
            }>
        }""")
    program = Program(tmp_path / "model.onnx")
    onnx.save(endless, program.path)
    stopping = {"go": np.array(False), "x": np.array(2, np.float32)}
    with Runner() as runner:
        with pytest.raises(RunError, match="no result"):
            runner.run(program, stopping | {"go": np.array(True)}, 0.2)
        assert runner.run(program, stopping, 60)[0] == [2]
        runner._child.kill()
        with pytest.raises(RunError, match="crashed"):
            runner.run(program, stopping, 60)
        assert runner.run(program, stopping, 60)[0] == [2]
