"""Small models and stand-in passes for the tests of the API, the check and the command line."""

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import ModelProto

from onnxloop.graph.protos import copy_of, nested_nodes
from onnxloop.passes import pipeline
from onnxloop.passes.journal import Entry, Journal, Settings

Edit = Callable[[ModelProto], None]


def parse(text: str) -> ModelProto:
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18, "other" : 1]>\n' + text)


def running_sum() -> ModelProto:
    return parse("""
        g (float[T,2] x, float[2] h0) => (float[2] h, float[T,2] hs) <int64 zero = {0}, bool yes = {1}> {
            shape = Shape(x)
            n = Gather(shape, zero)
            h, hs = Loop(n, yes, h0) <body = b (int64 i, bool c, float[2] s) => (bool co, float[2] so, float[2] o) {
                co = Identity(c)
                xi = Gather(x, i)
                so = Add(s, xi)
                o = Tanh(so)
            }>
        }""")


def outputs_of(model, feed: dict) -> list:
    import onnxruntime

    source = model.SerializeToString() if isinstance(model, ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"]).run(None, feed)


def floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(np.float32)


def swap(old: str, new: str) -> Edit:
    def edit(model: ModelProto) -> None:
        for node in nested_nodes(model.graph.node):
            if node.op_type == old:
                node.op_type = new

    return edit


def become(other: ModelProto) -> Edit:
    return lambda model: model.CopyFrom(other)


def install_passes(monkeypatch: pytest.MonkeyPatch, **edits: Edit) -> None:
    """Replace the pipeline with these edits, so that a test can have a faulty pass."""

    def optimize_model(model: ModelProto, settings: Settings, journal: Journal) -> ModelProto:
        model = copy_of(model)
        for name, edit in edits.items():
            if name not in settings.skip:
                edit(model)
                journal.add(Entry(name, True, "", "", "edited"))
        return model

    monkeypatch.setattr(pipeline, "PASSES", [SimpleNamespace(name=name, summary=name) for name in edits])
    monkeypatch.setattr(pipeline, "optimize_model", optimize_model)
