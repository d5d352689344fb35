"""The loop compiler for ONNX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxloop.errors import OnnxloopError, RejectedError

if TYPE_CHECKING:
    from onnxloop.api import (
        Prepared,
        Result,
        compile,
        convert,
        grad,
        inspect,
        list_passes,
        optimize,
        optimize_graph,
        prepare,
        run,
        triton,
        wrap,
    )

__all__ = [
    "OnnxloopError",
    "Prepared",
    "RejectedError",
    "Result",
    "compile",
    "convert",
    "grad",
    "inspect",
    "list_passes",
    "optimize",
    "optimize_graph",
    "prepare",
    "run",
    "triton",
    "wrap",
]


def __getattr__(name: str) -> Any:
    # The API loads on first use, so that `--help` and the check's child process start quickly.
    if name in __all__:
        return getattr(import_module("onnxloop.api"), name)
    raise AttributeError(f"module 'onnxloop' has no attribute {name!r}")
