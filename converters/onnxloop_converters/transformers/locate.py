"""Which files of a folder make up an exported decoder."""

import re
from pathlib import Path
from typing import NamedTuple

from onnxloop.errors import OnnxloopError

HOW_TO_EXPORT = "export it with `optimum-cli export onnx`, for a task that ends in -with-past"

_CONFIGS = ("generation_config.json", "config.json")
_ENCODER = "encoder_model"
_LAYOUTS = (("decoder_model_merged",) * 2, ("decoder_model", "decoder_with_past_model"), ("model",) * 2)
_FILE = re.compile(
    r"(encoder_model|decoder_model_merged|decoder_with_past_model|decoder_model|model)(?:[_.-](.+))?\.onnx"
)


class Export(NamedTuple):
    config: Path
    encoder: Path | None
    first: Path  # reads the prompt
    later: Path  # reads one token and the caches; it may be the same file
    files: frozenset[Path]  # those that no output may replace


def find_export(path: Path, variant: object = None) -> Export | None:
    """`variant` is what follows the usual names, as in `model_quantized.onnx`."""
    if not path.is_dir():
        return None
    # The hub keeps the models in onnx/, below the settings.
    homes = [path, path.resolve().parent] if path.resolve().name == "onnx" else [path]
    config = next((home / name for name in _CONFIGS for home in homes if (home / name).exists()), None)
    if config is None:
        return None
    found = {folder: _models_in(folder) for folder in (path, path / "onnx")}
    for folder, variants in found.items():
        if usable := {name: files for name, files in variants.items() if _decoders(files)}:
            files = usable[_chosen(list(usable), variant, folder)]
            encoder = files.get(_ENCODER) or variants.get("", {}).get(_ENCODER)
            first, later = _decoders(files)
            return Export(config, encoder, first, later, frozenset(filter(None, [config, encoder, *files.values()])))
    if any(found.values()) or config.name == _CONFIGS[0]:
        raise OnnxloopError(f"{path} has no ONNX decoder with a key-value cache: {HOW_TO_EXPORT}")
    return None


def _models_in(folder: Path) -> dict[str, dict[str, Path]]:
    """By variant, then by the usual name."""
    variants: dict[str, dict[str, Path]] = {}
    for file in sorted(folder.glob("*.onnx")):
        if match := _FILE.fullmatch(file.name):
            variants.setdefault(match[2] or "", {})[match[1]] = file
    return variants


def _decoders(files: dict[str, Path]) -> list[Path]:
    return next(([files[name] for name in names] for names in _LAYOUTS if files.keys() >= set(names)), [])


def _chosen(variants: list[str], wanted: object, folder: Path) -> str:
    if wanted is None and ("" in variants or len(variants) == 1):
        return min(variants)
    if wanted not in variants:
        others = ", ".join(filter(None, variants)) or "none"
        if wanted is None:
            raise OnnxloopError(f"{folder} has several variants ({others}): choose one with --set variant=NAME")
        raise OnnxloopError(f"--set: {folder} has no variant {wanted!r}; it has {others}")
    return str(wanted)
