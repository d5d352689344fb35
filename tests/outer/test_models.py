"""Every example model optimizes and compiles under the check, with no rewrite left out."""

from pathlib import Path

import pytest

import onnxloop

MODELS = sorted((Path(__file__).parents[2] / "models").glob("*/model.onnx"))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.parent.name)
@pytest.mark.parametrize("verb", ["optimize", "compile"])
def test_model(verb, path):
    result = getattr(onnxloop, verb)(path)
    assert (result.check.status, result.left_out) == ("passed", [])
    if verb == "compile":
        assert result.library and result.after.loops == 0
    else:
        blocked = any(entry.done and entry.rewrite == "linear-scans" for entry in result.rewrites)
        assert blocked or result.after.nodes < result.before.nodes  # a scan in blocks trades steps for nodes
