"""PaddlePaddle programs as ONNX. Every path that is not `.onnx` loads this file, so it imports little."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxloop_converters.paddle.locate import find_program


def convert(
    path: Path,
    outputs: Sequence[str] = (),
    signature: str | None = None,
    pins: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
) -> ModelProto | None:
    """None if `path` is not the file, the prefix or the folder of a Paddle program. The caller applies the last two."""
    if (program := find_program(path)) is None:
        return None
    from onnxloop_converters.paddle.model import convert_program

    return convert_program(program, outputs, signature)
