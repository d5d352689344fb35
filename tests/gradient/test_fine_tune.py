import subprocess
import sys
from pathlib import Path

import numpy as np

import onnxloop

ROOT = Path(__file__).parents[2]
WEIGHTS = ["gate.weight", "gate.bias", "candidate.weight", "candidate.bias"]


def test_the_example_lowers_its_loss(tmp_path):
    model, tuned = tmp_path / "train.onnx", tmp_path / "tuned.npz"
    onnxloop.grad(ROOT / "models/min_gru/model.onnx", model, wrt=WEIGHTS, feed_weights=True)
    printed = subprocess.check_output([sys.executable, ROOT / "examples/fine_tune.py", model, tuned], text=True)
    first, *_, last = (float(line.split()[-1]) for line in printed.splitlines())
    assert last < first / 4
    assert sorted(np.load(tuned)) == sorted(WEIGHTS)
