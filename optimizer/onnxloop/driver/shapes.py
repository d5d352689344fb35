"""The shapes of `--shape`, as people write them: `5,T`, `[5, T]`, `(5, 'T')`, or a sequence in Python or TOML."""

import re
from collections.abc import Iterable, Mapping, Set
from numbers import Integral
from typing import Any

from onnxloop.errors import OnnxloopError

_ENCLOSED = re.compile(r"\[(.*)\]|\((.*)\)", re.DOTALL)
_QUOTED = re.compile(r"""(['"])(.*)\1""")
_SIZE = re.compile(r"[+-]?\d{1,30}")
_FREE = ("None", "?")
# Exporters also name an axis by a formula, such as `past + 1` or `2*s0`. A number against a word is a missing comma.
_LETTER = re.compile(r"[^\W\d]")
_MISTAKE = re.compile(r"""[\[\]{}'",;=]|(?<![\w.])\d[\d.\s]*[^\W\d]|\w\s+\d""")


def read_shapes(shapes: Any, where: str = "--shape") -> dict[str, list[int | str]]:
    if not isinstance(shapes, Mapping):
        raise OnnxloopError(f"{where}: expected a shape for each input's name, got {shapes!r}")
    read = {}
    for name, shape in shapes.items():
        try:
            read[name] = [_dimension(item, f"{name}_dim{axis}") for axis, item in enumerate(_items(shape))]
        except ValueError:
            raise OnnxloopError(
                f"{where}: the shape of {name!r} must be whole numbers and names, as in 1,T,80; got {shape!r}"
            ) from None
    return read


def _items(shape: Any) -> Iterable[Any]:
    if isinstance(shape, str):
        enclosed = _ENCLOSED.fullmatch(text := shape.strip())
        text = (enclosed[1] or enclosed[2] or "").strip() if enclosed else text
        return text.removesuffix(",").split(",") if text else []
    return shape if isinstance(shape, Iterable) and not isinstance(shape, Mapping | Set | bytes) else [shape]


def _dimension(item: Any, own_name: str) -> int | str:
    """A free axis gets a name of its own, since a name that stands twice says that two sizes are equal."""
    if isinstance(item, Integral) and not isinstance(item, bool):
        return int(item)
    if not isinstance(item, str | None):
        raise ValueError
    quoted = _QUOTED.fullmatch(text := str(item).strip())
    text = quoted[2] if quoted else text
    if _SIZE.fullmatch(text):
        return int(text)
    if text in _FREE:
        return own_name
    if (
        _MISTAKE.search(text)
        or not _LETTER.search(text)
        or text.count("(") != text.count(")")
        or not text.isprintable()
    ):
        raise ValueError
    return text
