"""TensorFlow's GraphDef and SavedModel as ONNX, with no TensorFlow installed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxloop_converters.tensorflow.formats import recognize


def convert(
    path: Path,
    outputs: Sequence[str] = (),
    signature: str | None = None,
    pins: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
) -> ModelProto | None:
    """None if `path` is not TensorFlow's. Pinned inputs stay inputs, which nothing reads."""
    if (stored := recognize(path)) is None:
        return None
    from onnxloop_converters.tensorflow.conversion import convert_stored  # other formats do not pay for this

    return convert_stored(stored, outputs, signature, pins or {}, shapes or {})


def supported_operators() -> list[str]:
    from onnxloop_converters.tensorflow.conversion import SUPPORTED

    return sorted(SUPPORTED)
