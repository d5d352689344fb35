"""A decoder that Optimum exported from transformers, as one model that generates whole sequences.

Every path that is not `.onnx` loads this file, so it imports little.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxloop.errors import OnnxloopError
from onnxloop.io.files import Source
from onnxloop_converters.transformers.locate import find_export


def convert(
    path: Path,
    outputs: Sequence[str] = (),
    signature: str | None = None,
    pins: dict[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
) -> Source | None:
    """None if `path` is not the folder of an export. The settings of generation are taken out of `pins`."""
    pins = {} if pins is None else pins
    if (export := find_export(path, pins.pop("variant", None))) is None:
        return None
    if signature is not None:
        raise OnnxloopError(f"--signature: {path} is an exported decoder, which has none")
    from onnxloop_converters.transformers.model import convert_export

    return convert_export(export, pins, shapes or {})
