"""Gradients match PyTorch's recorded ones to 1e-4, on `models/` and on the workloads in ONNXLOOP_WORKLOADS."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import recordings
from gradient_support import compiled_session, is_real

from onnxloop.gradient import differentiate
from onnxloop.passes.journal import Journal, Settings
from onnxloop.passes.pipeline import optimize_model
from onnxloop.verify.compare import scales
from support import session

ROOTS = [Path(__file__).parents[2] / "models", *filter(None, [os.environ.get("ONNXLOOP_WORKLOADS")])]
FOLDERS = sorted({path.parent for root in ROOTS for path in Path(root).glob("*/workload.json")})
# Compiling takes seconds, so one model stands for all unless workloads are named.
CASES = [
    pytest.param(folder, mode, checkpoint, id=f"{folder.name}-{mode}{'-checkpoint' * checkpoint}")
    for folder in FOLDERS
    for mode in ("grad", "optimize", "compile")
    for checkpoint in (False, True)
    if len(ROOTS) > 1 or mode == "grad" or (not checkpoint and (mode == "optimize" or folder.name == "slstm"))
]


@pytest.mark.parametrize(("folder", "mode", "checkpoint"), CASES)
def test_matches_pytorch(folder, mode, checkpoint, tmp_path):
    if (recorded := np.load(recordings.FILE).get(recordings.key_of(folder))) is None:
        pytest.skip("record_autograd.py has not been run on this workload")
    model, feed = onnx.load(folder / "model.onnx"), recordings.inputs_of(folder)
    outputs, names = session(model).run(None, feed), recordings.variables(model.graph)
    for info, output in zip(model.graph.output, outputs, strict=True):
        feed |= {f"{info.name}.grad": recordings.seed_for(output.shape)} if is_real(output) else {}
    result = differentiate(model, names, checkpoint)
    if mode == "optimize":
        result = optimize_model(result, Settings(), Journal())
    runner = compiled_session(result, tmp_path) if mode == "compile" else session(result)
    for name, gradient in zip(names, runner.run(None, feed)[len(outputs) :], strict=True):
        got = recordings.summary(gradient)
        expected, recorded = recorded[: len(got)], recorded[len(got) :]
        assert (np.abs(got - expected) <= 1e-4 * np.minimum(scales(expected), expected[0])).all(), name
    assert not recorded.size
