"""The loop compiler for ONNX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxloop.errors import OnnxloopError

if TYPE_CHECKING:
    from onnxloop.api import Prepared, Result, compile, convert, inspect, list_passes, optimize, prepare, run, wrap

__all__ = [
    "OnnxloopError",
    "Prepared",
    "Result",
    "compile",
    "convert",
    "inspect",
    "list_passes",
    "optimize",
    "prepare",
    "run",
    "wrap",
]


def __getattr__(name: str) -> Any:
    # The API loads on first use, so that `--help` and the check's child process start quickly.
    if name in __all__:
        return getattr(import_module("onnxloop.api"), name)
    raise AttributeError(f"module 'onnxloop' has no attribute {name!r}")
