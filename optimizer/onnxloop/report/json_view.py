"""The result as one JSON object on standard output. docs/pipelines.md is the contract for its keys."""

import hashlib
import json
import platform
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields, is_dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from onnxloop.record import Result

FORMAT_VERSION = 1  # raised when a key is removed or changes its meaning
_PACKAGES = {"onnxloop": ["onnxloop"], "onnx": ["onnx"], "onnxruntime": ["onnxruntime-gpu", "onnxruntime"]}


def show(result: Result) -> None:
    # The fields without a repr are the model, the library and the drawings.
    record = {field.name: getattr(result, field.name) for field in fields(result) if field.repr}
    _print(record | {"read": _hashed(result.read), "written": _hashed(result.written), "versions": versions()})


def show_passes(passes: Mapping[str, str]) -> None:
    listed = [{"name": name, "summary": text} for name, text in passes.items()]
    _print({"command": "passes", "passes": listed, "versions": versions()})


def versions() -> dict[str, str | None]:
    """From the packages' metadata, since importing ONNX Runtime is left to the check's child process."""
    found = {
        key: next((package.version for name in names for package in distributions(name=name)), None)
        for key, names in _PACKAGES.items()
    }
    return found | {"python": platform.python_version(), "platform": f"{sys.platform}-{platform.machine()}"}


def _hashed(paths: Iterable[Path]) -> list[dict[str, Any]]:
    files = []
    for path in filter(Path.is_file, paths):
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        files.append({"path": path, "bytes": path.stat().st_size, "sha256": digest})
    return files


def _print(record: dict[str, Any]) -> None:
    """A line for each model in a pipe, and indented for a person."""
    indent = 2 if sys.stdout.isatty() else None
    print(json.dumps({"format": FORMAT_VERSION} | record, indent=indent, default=_plain), flush=True)


def _plain(value: Any) -> Any:
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)
