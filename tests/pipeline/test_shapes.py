"""A shape means the same however it is written, and wherever."""

import json
from pathlib import Path

import numpy as np
import pytest

import onnxloop
from onnxloop.driver.shapes import read_shapes
from onnxloop.graph.protos import dims_of
from outer_support import running_sum

MEANINGS = [
    (["5,16", "[5,16]", "(5, 16)", " [ 5 , 16, ] ", (5, 16), ["5", "16"], np.array([5, 16])], [5, 16]),
    (["T,16", "[T, 16]", "('T', 16)", '["T", 16]', ["T", 16]], ["T", 16]),
    (["5", "(5,)", "[5]", 5], [5]),
    (["", "[]", "( )", ()], []),
    (["(None, None, 2)", "?,?,2", [None, None, 2]], ["x_dim0", "x_dim1", 2]),
    (
        ["[past + 1, 2*s0, floor(T/2), p2o.Dim.0, batch size]"],
        ["past + 1", "2*s0", "floor(T/2)", "p2o.Dim.0", "batch size"],
    ),
]
NONSENSE = [
    "[5,16",
    "5,16]",
    "(5,16]",
    "(T,16",
    "[[5,16]]",
    "5,,16",
    ",",
    "5 16",
    "T 16",
    "5x16",
    "1xTx80",
    "5;16",
    "5*16",
]
NONSENSE += ["5.0,2", "1e3", "{5,16}", "'T,2", "9" * 5000, "\udce9", [5.0], [True], [[5]], {"T": 5}, {5}, b"5", 1.5]


@pytest.mark.parametrize(("shape", "dims"), [(shape, dims) for shapes, dims in MEANINGS for shape in shapes])
def test_what_a_shape_means(shape, dims):
    assert read_shapes({"x": shape}) == {"x": dims} == read_shapes({"x": dims})


@pytest.mark.parametrize("shape", NONSENSE, ids=lambda shape: ascii(shape)[:20])
def test_nonsense_is_refused(shape):
    with pytest.raises(onnxloop.OnnxloopError, match="--shape: the shape of 'x' must be whole numbers and names"):
        onnxloop.convert(running_sum(), shape={"x": shape})


def test_in_python():
    assert dims_of(onnxloop.convert(running_sum(), shape={"x": "[5, 2]"}).model.graph.input[0].type) == [5, 2]
    with pytest.raises(onnxloop.OnnxloopError, match="a shape for each input's name"):
        onnxloop.convert(running_sum(), shape="x=5,2")


@pytest.mark.parametrize(
    ("flags", "stored"),
    [
        ("--shape x=[5,2]", ""),
        ("--shape 'x=(5, 2)'", ""),
        ("", 'shape = { x = "[5,2]" }'),
        ("", 'shape = ["x=(5, 2)"]'),
    ],
)
def test_on_the_command_line_and_in_a_file(command, flags, stored):
    Path("options.toml").write_text(stored)
    record = json.loads(command(f"convert model.onnx -o out.onnx --config options.toml --json {flags}")[1])
    assert record["status"] == "ok" and record["options"]["shape"] == {"x": [5, 2]}


def test_nonsense_in_a_file_names_the_file(command):
    Path("options.toml").write_text("shape = { x = [1.5, 2] }")
    status, _, error = command("convert model.onnx -o out.onnx --config options.toml")
    assert (
        status == 1 and error.startswith("onnxloop: options.toml: shape: the shape of 'x'") and error.count("\n") == 1
    )
