"""The result as one JSON object on standard output."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from onnxloop.record import Result

FORMAT_VERSION = 1  # raised when a key is removed or changes its meaning


def show(result: Result) -> None:
    # The fields without a repr are the model and the library themselves.
    _print({field.name: getattr(result, field.name) for field in fields(result) if field.repr})


def show_passes(passes: Mapping[str, str]) -> None:
    _print({"command": "passes", "passes": [{"name": name, "summary": text} for name, text in passes.items()]})


def _print(record: dict[str, Any]) -> None:
    print(json.dumps({"format": FORMAT_VERSION} | record, indent=2, default=_plain))


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else asdict(value)
