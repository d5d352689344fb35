"""A kernel's working memory: which buffers take turns in one place, and how a model records the total."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from onnxloop.graph.ir import Value
from onnxloop.graph.symbolic import Atom, Call, Dim, Symbol, product, symbols, terms_of
from onnxloop.memory.liveness import Key, Span

Place = tuple[int, int | None]  # an input and its axis; None stands for its only element


def share_slots(buffers: Iterable[Key], lives: Mapping[Key, Span], size: Callable[[Key], int]) -> list[list[Key]]:
    """Groups of buffers that are never in use together, the largest first in each."""
    slots: list[list[Key]] = []
    for buffer in sorted(buffers, key=size, reverse=True):
        first, last = lives[buffer]
        free = (slot for slot in slots if all(lives[b].last < first or last < lives[b].first for b in slot))
        if (slot := next(free, None)) is None:
            slots.append(slot := [])
        slot.append(buffer)
    return slots


def write_size(size: Dim, places: Mapping[Symbol, Place]) -> str:
    """As JSON: a list of terms, each a coefficient and its factors."""

    def atom(part: Atom) -> Any:
        if isinstance(part, Call):
            bounds = [x for x in part.arguments if part.function == "min" and symbols(x) <= places.keys()]
            arguments = bounds * 2 if len(bounds) == 1 else part.arguments  # room for rows is at most a loop's limit
            return {part.function: list(map(terms, arguments))}
        return {"input": places[part]} if isinstance(part, Symbol) and part in places else {}

    def terms(dim: Dim) -> Any:
        return [[coefficient, *map(atom, atoms)] for atoms, coefficient in terms_of(dim).items()]

    return json.dumps(terms(size), separators=(",", ":"))


def read_size(text: str, inputs: Sequence[Value]) -> Dim:
    """A symbol of its own stands for whatever cannot be told from the inputs."""

    def atom(part: dict[str, Any]) -> Dim:
        ((kind, operands),) = part.items()
        if kind != "input":
            return Call(kind, ()).applied(map(terms, operands))
        value, axis = inputs[operands[0]], operands[1]
        size = value.item if axis is None else value.shape[axis]
        return Symbol().dim if size is None else size

    def terms(parts: list[Any]) -> Dim:
        return sum(product(atom(f) if f else Symbol().dim for f in factors) * scale for scale, *factors in parts)

    try:
        return terms(json.loads(text))
    except (ValueError, TypeError, LookupError, AttributeError):
        return Symbol().dim
