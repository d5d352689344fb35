"""Damaged files convert or get one line. `ONNXLOOP_FUZZ_ROUNDS` asks for a longer run."""

import os
import random
import shutil

import pytest
from google.protobuf import text_format
from tensorflow_support import graph_of, model_in

import onnxloop
from onnxloop_converters.tensorflow import supported_operators

ROUNDS = int(os.environ.get("ONNXLOOP_FUZZ_ROUNDS", "20"))
GRAPHS = ["nested_dataflow", "scan_gradient_dataflow", "cases_lowered", "keras_gru", "calls", "pools_free", "lists"]
EXTREMES = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 255, 2**31 - 1, 2**40, 2**63 - 1]


def damaged(data, rng):
    if rng.random() < 0.2:
        return data[: rng.randrange(len(data))]
    changed = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        changed[rng.randrange(len(data))] = rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])
    return bytes(changed)


def mutate(graph, rng):
    """An edit that keeps the file well formed, and so reaches further."""
    nodes = (
        rng.choice([graph.node, graph.node, *(function.node_def for function in graph.library.function)]) or graph.node
    )
    node, other = rng.choice(nodes), rng.choice(nodes)
    value = rng.choice(node.attr).value if node.attr else None
    match rng.randrange(7):
        case 0:
            node.op = rng.choice([other.op, rng.choice(supported_operators())])
        case 1 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice([*other.input, other.name, f"{other.name}:1"])
        case 2 if node.input:
            del node.input[rng.randrange(len(node.input))]
        case 3:
            node.input.append(rng.choice([other.name, f"^{other.name}"]))
        case 4 if node.attr:
            del node.attr[rng.randrange(len(node.attr))]
        case 5 if value and other.attr:
            value.CopyFrom(type(value).FromString(rng.choice(other.attr).value.SerializeToString()))
        case _ if value:
            number = rng.choice(EXTREMES)
            if value.HasField("tensor"):
                value.tensor.ClearField("tensor_content")
                value.tensor.int_val[:] = [max(min(number, 2**31 - 1), -(2**31))]
                if rng.random() < 0.3:
                    value.tensor.tensor_shape.dim.add(size=number)
            elif value.list.i:
                value.list.i[rng.randrange(len(value.list.i))] = number
            else:
                value.Clear()
                value.i = number


def outcome(path):
    try:
        onnxloop.convert(path)
    except onnxloop.OnnxloopError as error:
        assert "\n" not in str(error) and len(str(error)) < 2000
        return "refused"
    return "converted"


@pytest.mark.parametrize("name", GRAPHS)
def test_damaged_graphs(name, recordings, tmp_path):
    rng, path, outcomes = random.Random(name), tmp_path / "graph.pb", set()
    for _ in range(ROUNDS):
        graph = graph_of(recordings / name)
        if rng.random() < 0.3:
            data = damaged(graph.SerializeToString(), rng)
        else:
            for _ in range(rng.choice([1, 1, 3])):
                mutate(graph, rng)
            data = graph.SerializeToString()
        path.write_bytes(data)
        outcomes.add(outcome(path))
    assert "refused" in outcomes


def test_damaged_text(recordings, tmp_path):
    rng, path, outcomes = random.Random(0), tmp_path / "graph.pbtxt", set()
    text = text_format.MessageToString(graph_of(recordings / "conds_dataflow")).encode()
    for _ in range(ROUNDS):
        path.write_bytes(damaged(text, rng))
        outcomes.add(outcome(path))
    assert "refused" in outcomes


@pytest.mark.parametrize("name", ["saved_in_shards", "saved_session"])
@pytest.mark.parametrize("file", ["saved_model.pb", "variables/variables.index"])
def test_damaged_saved_models(name, file, recordings, tmp_path):
    folder = shutil.copytree(model_in(recordings / name), tmp_path / "model")
    rng, data, outcomes = random.Random(name), (folder / file).read_bytes(), set()
    for _ in range(ROUNDS):
        (folder / file).write_bytes(damaged(data, rng))
        outcomes.add(outcome(folder))
    assert "refused" in outcomes
