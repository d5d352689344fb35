"""What the user asked of the rewrites, and the record of what they did and declined."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

DEVICES = ("cpu", "cuda")
MEMORY_BUDGET = 64 * 2**20
KERNELS = "kernels"  # the rewrite that makes them
ONE_KERNEL = re.compile(rf"{KERNELS}:[1-9][0-9]*")  # the name under which `Settings.skip` leaves out a single kernel


@dataclass(frozen=True)
class Settings:
    skip: frozenset[str] = frozenset()  # names of passes to leave out
    unroll: bool = False  # remove loops whose trip count is known
    small: bool = False  # keep re-rolled loops even where the unrolled form is faster
    device: str = "cpu"  # where the result is meant to run: one of DEVICES
    memory_budget: int = MEMORY_BUDGET  # bytes that a loop's batched work may hold before it runs in blocks of steps
    force_strips: bool = False  # strips of a few steps instead, so that the short inputs of the check reach them


@dataclass(frozen=True)
class Entry:
    rewrite: str  # the name that `Settings.skip` takes
    done: bool
    loop: str  # the loop's node name, or "" for work outside loops
    node: str  # the node concerned, or ""
    detail: str  # what was done, or why it was not


@dataclass
class Journal:
    entries: dict[Entry, None] = field(default_factory=dict)  # an ordered set: passes run in rounds
    kernels: list[str] = field(default_factory=list)  # those that were made, as `Settings.skip` names them
    # Sees the graph before the first pass, with an empty name, and after each pass that changed it.
    watch: Callable[[str, Any], None] = lambda rewrite, graph: None
    watch_kernel: Callable[[Any], None] = lambda nodes: None  # sees the nodes of each kernel
    dump: Callable[[str, Callable[[], str]], None] = lambda step, text: None  # gets the IR after each step

    def add(self, entry: Entry) -> None:
        self.entries[entry] = None

    def rewrites_done(self) -> list[str]:
        return list(dict.fromkeys(entry.rewrite for entry in self.entries if entry.done))
