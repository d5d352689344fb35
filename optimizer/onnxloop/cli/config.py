"""Options from `[tool.onnxloop]` in the nearest pyproject.toml, or from a file that the user names."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxloop.cli.table import OPTIONS, PATH
from onnxloop.errors import OnnxloopError
from onnxloop.options import require_known

Values = dict[str, Any]


@dataclass
class Config:
    """The options for one verb: those for every model, and those for single ones."""

    path: Path | None = None
    common: Values = field(default_factory=dict)
    by_model: dict[Path, Values] = field(default_factory=dict)

    def options_for(self, model: Path) -> Values:
        return self.common | self.by_model.get(model.resolve(), {})


def nearest_pyproject() -> Path | None:
    here = Path.cwd()
    candidates = (Path(*[".."] * depth, "pyproject.toml") for depth in range(len(here.parts)))
    return next(filter(Path.is_file, candidates), None)


def read_config(path: Path, verb: str, verbs: dict[str, list[str]]) -> Config:
    """`verbs` has the options of each verb. All of the file is checked, whichever verb asks."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise OnnxloopError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise OnnxloopError(f"{path} is not TOML in UTF-8: {error}") from error
    if path.name == "pyproject.toml" or "tool" in document:
        document = _table(_table(document.get("tool", {}), f"{path}: tool").get("onnxloop", {}), f"{path}: onnxloop")
    if not document:
        return Config()

    def values(table: Any, where: str, known: list[str] | None = None) -> Values:
        every = _values(_table(table, where), where, path.parent, known or list(OPTIONS))
        return {name: value for name, value in every.items() if name in verbs[verb]}

    models = _table(document.pop("models", {}), f"{path}: models")
    by_verb = {name: values(document.pop(name, {}), f"{path}: {name}", known) for name, known in verbs.items()}
    by_model = {(path.parent / name).resolve(): values(table, f"{path}: {name}") for name, table in models.items()}
    return Config(path, values(document, str(path)) | by_verb[verb], by_model)


def _table(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise OnnxloopError(f"{where}: expected a table, got {value!r}")
    return value


def _values(table: dict[str, Any], where: str, folder: Path, known: list[str]) -> Values:
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name == "library":
            raise OnnxloopError(f"{where}: a library runs code, so only --library may name one")
        require_known(where, [key.replace("_", "-")], [option.replace("_", "-") for option in known])
        option = OPTIONS[name]
        if type(value) not in option.kind.stored:
            raise OnnxloopError(f"{where}: {key}: expected {option.kind.expected}, got {value!r}")
        values[name] = folder / value if option.kind is PATH else option.read(value, f"{where}: {key}")
    return values
