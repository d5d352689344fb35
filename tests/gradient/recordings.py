"""What `record_autograd.py` and the test of its recordings agree on. A recording keeps a sample of each gradient."""

import hashlib
import json
from pathlib import Path

import numpy as np
import onnx

FILE = Path(__file__).parent / "autograd.npz"
SAMPLE = 96


def key_of(folder):
    return f"{folder.name}-{hashlib.sha256((folder / 'model.onnx').read_bytes()).hexdigest()[:8]}"


def variables(graph):
    """The inputs, then the float weights at any depth that are more than one number."""
    names = [value.name for value in graph.input]
    return names + list(dict.fromkeys(_weights(graph)))


def _weights(graph):
    yield from (t.name for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT and np.prod(t.dims) > 1)
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _weights(attribute.g)


def inputs_of(folder):
    """The small size with two rows. RandomState, because NumPy keeps its numbers the same for good."""
    workload, random = json.loads((folder / "workload.json").read_text()), np.random.RandomState(0)
    sizes, feed = workload["sizes"]["small"] | {"B": 2}, {}
    for name, spec in workload["inputs"].items():
        shape = [sizes.get(dim, dim) for dim in spec["shape"]]
        normal = spec["dist"] == "normal"
        values = random.normal(size=shape) if normal else random.uniform(spec["low"], spec["high"], shape)
        feed[name] = values.astype(np.float32)
    return feed


def seed_for(shape):
    return np.random.RandomState(1).normal(size=shape).astype(np.float32)


def summary(gradient):
    """The largest magnitude, the root mean square, and some elements."""
    flat = np.ravel(gradient).astype(np.float64)
    chosen = flat[np.random.RandomState(2).permutation(flat.size)[:SAMPLE]]
    return np.array([np.abs(flat).max(), np.sqrt(np.mean(flat**2)), *chosen], np.float32)
