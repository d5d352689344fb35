"""--set, --shape and --outputs."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxloop import OnnxloopError
from onnxloop.driver.specialize import specialize
from onnxloop.graph.protos import dims_of, names_of
from outer_support import floats, outputs_of, parse, running_sum

MODEL = """
    g (float[T,B] a, float[T,?] b, int64 n, bool flag, float[2] w = {1, 2}) => (float[T,B] sum, float[2] twice) {
        minus = Neg(a)
        sum = Add(minus, b)
        twice = Add(w, w)
    }"""


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("n", "16000", np.int64(16000)),
        ("flag", "True", np.bool_(True)),
        ("w", "3,4.5", np.float32([3, 4.5])),
        ("w", "-inf", np.float32([-np.inf, -np.inf])),
        ("a", "[[1,2]]", np.float32([[1, 2]])),
        ("b", np.zeros((1, 3)), np.zeros((1, 3), np.float32)),
    ],
)
def test_a_pinned_input_becomes_a_constant(name, given, expected):
    original = parse(MODEL)
    model = specialize(original, pins={name: given})
    onnx.checker.check_model(model)
    (tensor,) = [tensor for tensor in model.graph.initializer if tensor.name == name]
    np.testing.assert_array_equal(numpy_helper.to_array(tensor), expected, strict=True)
    assert name not in names_of(model.graph.input)
    assert original == parse(MODEL)


def test_a_shape_leaves_the_inputs_that_share_a_symbol():
    a, b, *_ = specialize(parse(MODEL), shapes={"a": [5, "N"]}).graph.input
    assert (dims_of(a.type), dims_of(b.type)) == ([5, "N"], dims_of(parse(MODEL).graph.input[1].type))


def test_an_inner_value_can_be_the_output():
    model = specialize(parse(MODEL), outputs=["minus"])
    onnx.checker.check_model(model, full_check=True)
    assert [node.op_type for node in model.graph.node] == ["Neg"]


def test_selected_outputs_keep_what_a_body_captures():
    model = specialize(running_sum(), outputs=["hs"])
    feed = {"x": floats(3, 2), "h0": floats(2)}
    np.testing.assert_array_equal(outputs_of(model, feed), outputs_of(running_sum(), feed)[1:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pins": {"z": 1}}, "no input 'z'; it has a, b"),
        ({"pins": {"n": "1.5"}}, "not a value of type int64"),
        ({"pins": {"n": "many"}}, "not a value of type int64"),
        ({"pins": {"flag": "2"}}, "not a value of type bool"),
        ({"pins": {"w": "1,2,3"}}, "has shape"),
        ({"shapes": {"a": [1]}}, "contradicts"),
        ({"shapes": {"w": [3]}}, "contradicts"),
        ({"shapes": {"a": [-1, 2]}}, "at least 0"),
        ({"outputs": ["z"]}, "no value 'z'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(OnnxloopError, match=message):
        specialize(parse(MODEL), **options)
