"""Tells from its first bytes what a file is that should have been a model."""

import re
from pathlib import Path

from onnxloop.errors import OnnxloopError

_NO_CONTENT = {
    rb"\Z": "is empty",
    rb"(\xef\xbb\xbf)?version https://git-lfs": "is a Git LFS pointer, not the file itself: run `git lfs pull`",
}
_OTHER_FORMATS = {
    rb"PK\x03\x04": "is a zip archive, such as a PyTorch or Keras checkpoint: export the model to ONNX first",
    rb"\x80[\x02-\x05]": "is a Python pickle, such as a PyTorch checkpoint: export the model to ONNX first",
    rb"\x89HDF": "is an HDF5 file, such as a Keras checkpoint: export the model to ONNX or as a SavedModel first",
    rb"\x1f\x8b": "is compressed with gzip: unpack it first",
    rb"GGUF": "is a GGUF file, which holds weights but no graph",
    rb'.{4}\0{4}\{"': "is a safetensors file, which holds weights but no graph",
    rb".{4}TFL3": "is a TensorFlow Lite model: give the SavedModel that it was made from",
    rb".{4}ORTM": "is in ONNX Runtime's own format: give the ONNX file that it was made from",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)": "is a web page, not a model: download it again",
}


def require_content(path: Path) -> None:
    """No reader can do anything with these."""
    _refuse(path, _NO_CONTENT)


def refuse_other_formats(path: Path) -> None:
    _refuse(path, _OTHER_FORMATS)


def _refuse(path: Path, verdicts: dict[bytes, str]) -> None:
    if path.is_file():  # a pipe can be read only once
        with path.open("rb") as stream:
            start = stream.read(64)
        for pattern, verdict in verdicts.items():
            if re.match(pattern, start, re.DOTALL):
                raise OnnxloopError(f"{path} {verdict}")
