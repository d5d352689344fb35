"""The `sh` and `python` blocks of the docs, and the folder in which they run.

A comment on the line above a block changes what happens to it:

    <!-- not run: WHY -->       it is left out
    <!-- needs: MODULE -->      it is left out unless that module is installed
    <!-- run by TEST -->        it needs another tool, and that test runs it
    <!-- first: COMMAND -->     this shell command runs before it; $REPOSITORY is the checkout
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from outer_support import floats, parse

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    marker: str
    language: str
    code: str


def blocks_of(page):
    return [Block(*groups) for groups in _BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))]


def recurrent_model():
    return parse("""
        rnn (float[T,4] x, float[4] h0) => (float[T,4] y, float[4] h)
            <int64 zero = {0}, bool yes = {1}, float[4] w = {0.5, -0.3, 0.8, 0.1}> {
            shape = Shape(x)
            n = Gather(shape, zero)
            [cell] h, y = Loop(n, yes, h0)
            <body = b (int64 i, bool c, float[4] s) => (bool go, float[4] t, float[4] o) {
                go = Identity(c)
                row = Gather(x, i)
                centred = Sub(row, w)
                gate = Sigmoid(centred)
                scale = Cos(h0)
                kept = Mul(s, scale)
                sum = Add(kept, gate)
                t = Sin(sum)
                o = Softplus(t)
            }>
        }""")


def furnish(folder):
    """What an example may assume: the repository's `models` and `examples`, and these three files."""
    for name in ("models", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    onnx.save(recurrent_model(), folder / "model.onnx")
    step = parse("step (float[4] x, float[4] h) => (float[4] y, float[4] h_next) { h_next = Add(x, h) y = Tanh(h) }")
    onnx.save(step, folder / "step.onnx")
    np.savez(folder / "sample.npz", x=floats(200, 4), h0=floats(4))


def shell(script, folder, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "REPOSITORY": str(ROOT)} | variables
    line = ["bash", "-e", "-o", "pipefail", "-c", script]
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout
