"""The settings of generation: those of the export's JSON file, overridden by `--set`. Names are transformers' own."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np

from onnxloop.errors import OnnxloopError, one_line
from onnxloop.io.files import read_bytes

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Generation:
    eos_token_id: Tokens = ()
    pad_token_id: int | None = None
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    forced_bos_token_id: Tokens = ()
    forced_eos_token_id: Tokens = ()
    min_length: int = 0
    min_new_tokens: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0

    @property
    def pad(self) -> int:
        return self.eos_token_id[0] if self.pad_token_id is None else self.pad_token_id


def _whole(least: float) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and least <= value < 2**31


def _number(holds: Callable[[float], bool]) -> Callable[[Any], bool]:
    return lambda value: type(value) in (int, float) and -1e30 < value < 1e30 and holds(value)


_TOKENS = "a token or a list of tokens", lambda value: all(map(_whole(0), value))
_COUNT = "a whole number, at least 0", _whole(0)
_POSITIVE = "a number above 0", _number(lambda value: value > 0)
_KINDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **{field.name: _TOKENS for field in fields(Generation) if field.default == ()},
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "top_k"), _COUNT),
    **dict.fromkeys(("repetition_penalty", "temperature"), _POSITIVE),
    "pad_token_id": ("a token", _whole(-1)),
    "num_beams": ("a whole number, at least 1", _whole(1)),
    "length_penalty": ("a number", _number(math.isfinite)),
    "early_stopping": ("true, false or never", lambda value: type(value) is bool or value == "never"),
    "do_sample": ("true or false", lambda value: type(value) is bool),
    "top_p": ("a number from 0 to 1", _number(lambda value: 0 <= value <= 1)),
}
_FOR_SAMPLING = ("temperature", "top_k", "top_p")

# What would change the tokens and is not built, each with the value that turns it off, as null does.
_REFUSED: dict[str, Any] = {
    "bad_words_ids": [],
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "max_time": None,
    "num_return_sequences": 1,
    "remove_invalid_values": False,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
}
_REFUSED_IN_GREEDY_SEARCH = {"penalty_alpha": 0}
_REFUSED_IN_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "min_p": 0, "typical_p": 1}
_REFUSED_IN_BEAM_SEARCH = {
    "diversity_penalty": 0,
    "do_sample": False,
    "num_beam_groups": 1,
    "renormalize_logits": False,
}
_NAMES = {*_KINDS, *_REFUSED, *_REFUSED_IN_GREEDY_SEARCH, *_REFUSED_IN_SAMPLING, *_REFUSED_IN_BEAM_SEARCH}
_NAMES |= {"cache_implementation"}


def read_settings(config: Path, pins: dict[str, Any]) -> Generation:
    """Takes the settings out of `pins`. What stays there names inputs."""
    overrides = {name: _parsed(pins.pop(name)) for name in list(pins) if name in _NAMES}
    given = _stored(config) | overrides
    if "top_k" in given and given["top_k"] is None:  # the one setting whose default is not "off"
        given["top_k"] = 0
    given = {name: value for name, value in given.items() if value is not None}
    values = {}
    for name, (expected, is_valid) in _KINDS.items():
        unused = name in _FOR_SAMPLING and not given.get("do_sample")
        if unused and name in overrides and overrides.get("do_sample") is not False:
            raise OnnxloopError(f"--set: {name} only applies to sampling: add --set do_sample=true")
        if name in given and not unused:
            values[name] = value = given[name]
            if _KINDS[name] is _TOKENS:
                values[name] = tuple(value) if isinstance(value, list | tuple) else (value,)
            if not is_valid(values[name]):
                raise OnnxloopError(
                    f"{'--set' if name in overrides else config}: {name} must be {expected}, not {value!r}"
                )
    settings = Generation(**values)
    _refuse_others(given, settings)
    return settings


def _refuse_others(given: dict[str, Any], settings: Generation) -> None:
    search, by_search = "greedy search", dict[str, Any](_REFUSED_IN_GREEDY_SEARCH)
    if settings.num_beams > 1:
        search, by_search = "beam search", _REFUSED_IN_BEAM_SEARCH
    elif settings.do_sample:
        search, by_search = "sampling", _REFUSED_IN_SAMPLING
    names = [name for name, off in (_REFUSED | by_search).items() if given.get(name, off) != off]
    names += ["cache_implementation"] * (given.get("cache_implementation") == "quantized")
    if names:
        remedy = " ".join(f"--set {name}=null" for name in names)
        raise OnnxloopError(f"{search} with {', '.join(names)} is not supported: to do without, add {remedy}")


def read_json(config: Path) -> dict[str, Any]:
    try:
        stored = json.loads(read_bytes(config))
    except (ValueError, RecursionError) as error:
        raise OnnxloopError(f"{config} is not valid JSON: {one_line(error)}") from error
    if not isinstance(stored, dict):
        raise OnnxloopError(f"{config} does not hold a JSON object")
    return stored


def _stored(config: Path) -> dict[str, Any]:
    stored = read_json(config)
    if config.name != "config.json":
        return stored
    # A model's own configuration may keep them with its text decoder, and null there means the default.
    layers = [stored.get("decoder"), stored.get("text_config"), stored]
    return {name: value for x in layers if isinstance(x, dict) for name, value in x.items() if value is not None}


def _parsed(value: Any) -> Any:
    """From the command line it is text: JSON, Python's None, True and False, a list without brackets, or a word."""
    if not isinstance(value, str):
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    text = value.lower().replace("none", "null")
    try:
        return json.loads(f"[{text}]" if "," in text and not text.startswith("[") else text)
    except (ValueError, RecursionError):
        try:
            return float(text)  # .5 is not JSON
        except ValueError:
            return value
