"""TensorFlow's GraphDef and SavedModel as ONNX, with no TensorFlow installed."""

from collections.abc import Sequence
from pathlib import Path

from onnx import ModelProto


def convert(path: Path, outputs: Sequence[str] = (), signature: str | None = None) -> ModelProto | None:
    return None
