"""The recorded edge values, and a comparison that sees NaN, the sign of zero and small results."""

import tarfile
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from edge_values import together_and_alone

import onnxloop
from support import session

_SCRATCH = tempfile.TemporaryDirectory()
RELATIVE = {2: 4e-3, 4: 2e-5, 8: 1e-11}  # by the size of a float, and to each element on its own


@cache
def cases():
    """Each one's folder, by names such as "paddle-3.3.1/unary_float32"."""
    for path in Path(__file__).parent.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(Path(_SCRATCH.name) / path.name.removesuffix(".tar.xz"), filter="data")
    return {f"{folder.parent.name}/{folder.name}": folder for folder in sorted(Path(_SCRATCH.name).glob("*/*"))}


def tables(name):
    """Each feed, with the framework's results by label: for all rows together, and for each alone."""
    for path in sorted(cases()[name].glob("data*.npz")):
        with np.load(path) as arrays:
            feed, together, alone = (
                {key.removeprefix(part): arrays[key] for key in arrays if key.startswith(part)}
                for part in ("in:", "together:", "alone:")
            )
        yield feed, {label: (together[label], alone[label]) for label in together}


@cache
def converted(name):
    if name.startswith("paddle"):
        return onnxloop.convert(cases()[name]).model
    count = len(next(tables(name))[1])
    return onnxloop.convert(cases()[name] / "model.pb", outputs=[f"y{k}:0" for k in range(count)]).model


def results(model, feed):
    runner = session(model)
    names = [x.name for x in runner.get_inputs()]
    return together_and_alone(lambda rows: runner.run(None, {n: rows[n.removesuffix(":0")] for n in names}), feed)


def agrees(got, expected, margin=0.0, signed=True):
    """For each element. TensorFlow flushes subnormal numbers to zero, so those count as close to it."""
    if expected.dtype.kind != "f":
        return got == expected
    margin = margin + float(np.finfo(expected.dtype).tiny)
    close = np.isclose(got.astype(float), expected.astype(float), RELATIVE[expected.itemsize], margin, equal_nan=True)
    return close & ~(signed & (got == 0) & (expected == 0) & (np.signbit(got) != np.signbit(expected)))
