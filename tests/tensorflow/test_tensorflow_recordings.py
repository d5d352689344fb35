"""Converted models against what TensorFlow itself computed."""

import numpy as np
import pytest
from tensorflow_support import RECORDED, assert_as_recorded, converted, model_in, runs_of

import onnxloop
from onnxloop_converters.tensorflow import supported_operators
from onnxloop_converters.tensorflow.schema import messages
from support import operators, per_step, session

EXACT = [name for name in RECORDED if name != "noise"]
PROGRAMS = [name for name in EXACT if name.endswith("_dataflow")] + ["block_lstm", "running", "tagger"]
RECURRENT = {
    "dynamic_rnn": "LSTM",
    "dynamic_rnn_from_states": "LSTM",
    "stacked_cells": "LSTM GRU",
    "bidirectional": "LSTM GRU",
    "keras_lstm": "LSTM",
    "keras_gru": "GRU",
}


@pytest.mark.parametrize("name", EXACT)
def test_converted(name, recordings):
    assert_as_recorded(converted(recordings / name), recordings / name)


@pytest.mark.parametrize("name", PROGRAMS)
def test_optimized(name, recordings):
    assert_as_recorded(onnxloop.optimize(converted(recordings / name), check=False).model, recordings / name)


@pytest.mark.parametrize(("name", "ops"), RECURRENT.items())
def test_cells_become_recurrent_operators(name, ops, recordings):
    model = onnxloop.optimize(converted(recordings / name), check=False, skip="blocks").model
    assert {operators(model)[op] for op in ops.split()} == {1}
    assert not per_step(model)
    assert_as_recorded(model, recordings / name)


@pytest.mark.parametrize("name", ["stacked_cells", "keras_gru"])
def test_cells_become_kernels(name, recordings, tmp_path):
    result = onnxloop.compile(converted(recordings / name), tmp_path / "out.onnx", check=False)
    assert not per_step(result.model)
    assert_as_recorded(result.model, recordings / name, result.library_path)


@pytest.mark.parametrize("name", ["scans_dataflow", "scans_functional", "scans_lowered", "given_state_dataflow"])
def test_arrays_become_slices_and_stacks(name, recordings):
    model = onnxloop.optimize(converted(recordings / name), check=False, skip="blocks").model
    assert operators(model)["Scan"] == 1
    assert not {"Gather", "ScatterND", "Concat"} & set(per_step(model))


def test_noise_has_the_same_distribution(recordings):
    ((feed, expected),) = runs_of(recordings / "noise")
    for got, wanted in zip(session(converted(recordings / "noise")).run(None, feed), expected.values(), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        error = 8 * wanted.std() / np.sqrt(wanted.size)
        np.testing.assert_allclose([got.mean(), got.std()], [wanted.mean(), wanted.std()], atol=error)


def test_each_supported_operator_is_recorded(recordings):
    seen = set()
    for name in RECORDED:
        path = model_in(recordings / name)
        if path.is_dir():
            graph = messages.SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
        else:
            graph = messages.GraphDef.FromString(path.read_bytes())
        seen |= {node.op for nodes in (graph.node, *(f.node_def for f in graph.library.function)) for node in nodes}
    # TensorFlow 2 does not write these; other tests rename nodes to get them.
    old = {"Variable", "PlaceholderV2", "ControlTrigger", *(op for op in supported_operators() if op.startswith("Ref"))}
    assert set(supported_operators()) - seen <= old
    assert len(seen & set(supported_operators())) >= 180
