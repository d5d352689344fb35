"""Every example model optimizes and compiles under the check, with no rewrite left out."""

from pathlib import Path

import onnx
import pytest

import onnxloop
from support import nodes

MODELS = sorted((Path(__file__).parents[2] / "models").glob("*/model.onnx"))
COPY_LOOPS = ("linear-scans", "log-sums", "blocks")  # these make several versions of a loop, so more nodes


def longest_step(model):
    bodies = [a.g for node in nodes(model.graph) if node.op_type in ("Loop", "Scan") for a in node.attribute]
    return max((len(list(nodes(body))) for body in bodies), default=0)


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.parent.name)
@pytest.mark.parametrize("verb", ["optimize", "compile"])
def test_model(verb, path):
    result = getattr(onnxloop, verb)(path)
    assert (result.check.status, result.left_out) == ("passed", [])
    if verb == "compile":
        assert result.library and result.after.loops == 0
        described = onnxloop.inspect(path)
        assert described.loops and not described.remaining_loops
    else:
        assert longest_step(onnxloop.optimize(path, check=False, skip="blocks").model) < longest_step(onnx.load(path))
        if not any(entry.done and entry.rewrite in COPY_LOOPS for entry in result.rewrites):
            assert result.after.nodes < result.before.nodes
