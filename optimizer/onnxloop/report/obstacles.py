"""What stays outside kernels, why, and how much time lies behind it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from onnxloop.passes.journal import KERNELS, Entry
from onnxloop.record import Obstacle
from onnxloop.report.breakdown import Spent, is_large_product, loops_around

_MOST = 20
_SUFFIX = re.compile(r"(_\d+|/blocks)$")
_LARGE = "large products are left to ONNX Runtime's own routines"
_ALONE = "too few neighbours share a kernel with it, or ONNX Runtime fuses it itself"
_STEPWISE = "ONNX Runtime calls each of its operators at every step"


def obstacles(outside: list[Spent], entries: Iterable[Entry], causes: Mapping[str, str] | None) -> list[Obstacle]:
    """The costliest first. `causes` says by operator what keeps it out of kernels, if any were asked for."""
    entries = list(entries)
    known = {entry.loop for entry in entries if entry.loop}
    refusals = {entry.loop: entry for entry in entries if entry.rewrite == KERNELS and not entry.done}
    times = defaultdict[tuple[str, str, str], float](float)
    for calls, ms in outside:
        operator = calls.site.operator
        if is_large_product(calls):
            key = "", operator, _LARGE
        elif loops := [original_name(name, known) for name in loops_around(calls)]:
            if refusal := next((refusals[name] for name in reversed(loops) if name in refusals), None):
                key = refusal.loop, "", f"{refusal.detail}, at {refusal.node}"
            else:
                key = loops[0], "", _STEPWISE + ("; only `compile` avoids that" if causes is None else "")
        else:
            key = "", operator, "only `compile` fuses operators" if causes is None else causes.get(operator, _ALONE)
        times[key] += ms
    return sorted((Obstacle(ms, *key) for key, ms in times.items()), key=lambda each: -each.ms)[:_MOST]


def original_name(name: str, known: Collection[str]) -> str:
    """A copy of a loop has its original's name, and then a suffix."""
    stem = name
    while stem not in known and (suffix := _SUFFIX.search(stem)):
        stem = stem[: suffix.start()]
    return stem if stem in known else name
