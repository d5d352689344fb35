"""Format 1 of the JSON record is a promise: `record_v1.json` stays as it is, and later releases only add to it."""

import hashlib
import json
from pathlib import Path

import onnx
import pytest
from doc_examples import ROOT, furnish, recurrent_model

STORED = json.loads(Path(__file__).with_name("record_v1.json").read_text())
NAMED_BY_THE_USER = ("options", "operators", "shapes")


def layout(value, path=""):
    """Each key's path with the type of its value."""
    kinds = {(path, "number" if type(value) in (int, float) else type(value).__name__)}
    if isinstance(value, dict) and not path.endswith(NAMED_BY_THE_USER):
        return kinds.union(*(layout(item, f"{path}.{key}") for key, item in value.items()))
    return kinds.union(*(layout(item, path) for item in value)) if isinstance(value, list) else kinds


@pytest.mark.parametrize("line", STORED)
def test_a_record_still_has_all_that_was_stored(command, line):
    furnish(Path())
    record = json.loads(command(line)[1])
    assert layout(STORED[line]) - layout(record) == set()
    for key in ("format", "command", "status", "source", "output", "library_path", "options", "before"):
        assert record[key] == STORED[line][key]
    documented = (ROOT / "docs/pipelines.md").read_text()
    assert [path for path, _ in layout(record) if path and f"`{path.split('.')[-1]}`" not in documented] == []


def test_hashes_are_those_of_the_files(command):
    model = recurrent_model()
    model.graph.initializer.append(onnx.helper.make_tensor("table", onnx.TensorProto.UINT8, [2048], bytes(2048), True))
    onnx.save(model, "large.onnx", save_as_external_data=True, location="weights")
    record = json.loads(command("convert large.onnx -o out.onnx --json")[1])
    files = record["read"] + record["written"]
    assert [Path(file["path"]).name for file in files] == ["large.onnx", "weights", "out.onnx", "out.onnx.data"]
    for file in files:
        content = Path(file["path"]).read_bytes()
        assert (file["bytes"], file["sha256"]) == (len(content), hashlib.sha256(content).hexdigest())
    assert record["versions"]["onnx"] == onnx.__version__ and record["versions"]["onnxruntime"]
