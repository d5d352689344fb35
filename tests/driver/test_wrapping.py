"""A wrapped model gives what calling the step model in a Python loop gives."""

import numpy as np
import onnx
import pytest

import onnxloop
from onnxloop import OnnxloopError
from onnxloop.graph.protos import dims_of
from outer_support import floats, outputs_of, parse

STEP = """
    g (float[T,3] x, float[T,3] h, bool flip) => (float[T,3] y, float[T,3] h_next) <float half = {0.5}> {
        step = Mul(h, half)
        h_next = If(flip) <then_branch = a () => (float[T,3] p) { p = Sub(step, x) },
                           else_branch = b () => (float[T,3] q) { q = Add(step, x) }>
        y = Tanh(h_next)
    }"""


@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize("optimized", [False, True])
def test_it_matches_calling_step_by_step(steps, optimized):
    model = onnxloop.wrap(parse(STEP), slice="x", state={"h": "h_next"}).model
    onnx.checker.check_model(model, full_check=True)
    model = onnxloop.optimize(model, check=False).model if optimized else model
    feed = {"x": floats(steps, 2, 3), "h": floats(2, 3), "flip": np.array(True)}
    ys, final = outputs_of(model, feed)
    assert len(ys) == steps
    state = feed["h"]
    for x, y in zip(feed["x"], ys, strict=True):
        expected, state = outputs_of(parse(STEP), feed | {"x": x, "h": state})
        np.testing.assert_allclose(y, expected, atol=1e-6)
    np.testing.assert_allclose(final, state, atol=1e-6)


def test_the_time_axis_takes_a_name_that_is_free():
    graph = onnxloop.wrap(parse(STEP), slice="x", state={"h": "h_next"}).model.graph
    assert [dims_of(value.type) for value in graph.output] == [["T_2", "T", 3], ["T", 3]]


def test_a_state_may_grow():
    step = parse("g (float[1] x, float[P] past) => (float[Q] present) { present = Concat <axis = 0> (past, x) }")
    model = onnxloop.wrap(step, slice="x", state={"past": "present"}).model
    (present,) = outputs_of(model, {"x": np.float32([[2], [3]]), "past": np.float32([1])})
    assert present.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("sliced", "state", "message"),
    [
        ("", {}, "at least one"),
        ("z", {}, "no input 'z'"),
        ("x", {"h": "z"}, "no output 'z'"),
        ("h", {"h": "h_next"}, "also a state"),
        ("x", {"flip": "y"}, "different types"),
    ],
)
def test_bad_names_are_refused(sliced, state, message):
    with pytest.raises(OnnxloopError, match=message):
        onnxloop.wrap(parse(STEP), slice=sliced, state=state)
