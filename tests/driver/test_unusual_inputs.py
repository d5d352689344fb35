"""The check tries inputs that break the names of dimensions, and integers that wrap around."""

import numpy as np
import pytest

import onnxloop
from onnxloop.verify.check import Checker
from outer_support import become, floats, install_passes, parse


def fault_of(monkeypatch, original, rewritten, **options):
    install_passes(monkeypatch, assumes=become(parse(rewritten)))
    (fault,) = onnxloop.optimize(parse(original), **options).left_out
    return fault.reason


@pytest.mark.parametrize("sample", [None, {"a": floats(4), "b": floats(4)}])
def test_axes_of_one_name_are_varied_apart(monkeypatch, sample):
    text = "g (float[N] a, float[N] b) => (int64[1] y) {{ y = Shape({}) }}"
    assert "a[1] b[" in fault_of(monkeypatch, text.format("b"), text.format("a"), sample=sample)


@pytest.mark.parametrize("kind", ["int32", "int64[N]", "uint32[2]"])
def test_integers_are_tried_where_they_wrap(monkeypatch, kind):
    text = f"g ({kind} a) => (bool{kind.lstrip('uint2346')} y) <{kind.partition('[')[0]} k = {{1000}}>"
    wraps, never = "{ b = Add(a, k) y = Less(b, a) }", "{ y = Less(a, a) }"
    assert "other values" in fault_of(monkeypatch, text + wraps, text + never)


def test_an_extreme_trip_count_is_not_waited_for():
    model = parse("""g (int64 n, float[N] a, float[N] b) => (float[?] y) <bool yes = {1}> {
        y = Loop(n, yes, a) <body = b (int64 i, bool c, float[?] s) => (bool co, float[?] so) {
            co = Identity(c) so = Add(s, b)
        }>
    }""")
    with Checker(model, {}) as checker:
        child = checker._runner._child
        assert min(int(probe.feed["n"]) for probe in checker.probes) == np.iinfo(np.int64).min
        assert checker._runner._child is child
        assert all(probe.feed["a"].shape == probe.feed["b"].shape for probe in checker.probes if probe.usual)


def test_a_name_that_the_user_repeats_is_a_promise():
    model = parse("g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }")
    result = onnxloop.optimize(model, shape={"a": ["K"], "b": ["K"]})
    assert (result.check.status, result.left_out) == ("passed", [])
