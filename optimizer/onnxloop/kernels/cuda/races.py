"""For the verifier: finds accesses of different threads that no barrier keeps in order.

Two statements are taken to map an element to different threads. Within one, positions are independent.
"""

from collections.abc import Generator, Iterator
from typing import NamedTuple, Self

from onnxloop.kernels.cuda.ir import (
    Barrier,
    ExitIfFailed,
    Level,
    NextEpoch,
    ThreadMapping,
    level_inside,
    with_levels,
)
from onnxloop.kernels.ir import Block, Branch, Buffer, Nest, Statement, TileLoop, buffer_of, walk


class Footprint(NamedTuple):
    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()

    @classmethod
    def of(cls, statement: Statement) -> Self:
        """Without the buffers that are declared inside it."""
        own = {buffer for inner in walk([statement]) for buffer in inner.declares}
        return cls(frozenset(statement.reads) - own, frozenset(statement.writes) - own)

    @classmethod
    def of_header(cls, statement: Statement) -> Self:
        """What a loop or a branch reads to decide on its bodies."""
        return cls(frozenset(map(buffer_of, statement.loads)))

    def __or__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.reads | other.reads, self.writes | other.writes)

    def hazards(self, other: "Footprint") -> frozenset[Buffer]:
        """The buffers that one writes and the other reads."""
        return self.writes & other.reads | self.reads & other.writes


def is_barrier(statement: Statement) -> bool:
    return isinstance(statement, Barrier | ExitIfFailed) and statement.level is not Level.THREAD


def is_control_flow(statement: Statement, level: Level) -> bool:
    """Whether the threads pass through its bodies together."""
    return bool(statement.bodies) and level_inside(statement, level) is not Level.THREAD


def races(block: Block) -> Iterator[str]:
    for statement, level in with_levels(block):
        if isinstance(statement, Barrier | ExitIfFailed) and is_barrier(statement) and statement.level is not level:
            yield f"a barrier for the {statement.level.name.lower()} stands where a {level.name.lower()} runs"
    slots = {statement.slots for statement in walk(block) if isinstance(statement, NextEpoch)}
    for hint in sorted(buffer.hint for buffer in set(_unordered(block, Footprint(), Level.GRID)) - slots):
        yield f"no barrier lies between a write and a read of '{hint}'"


def races_between_blocks(tile: TileLoop, in_global_memory: set[Buffer]) -> Iterator[str]:
    """The barriers of a group's blocks are each block's own, so only an all-gather passes results among them."""
    plans = {s: s.plan for s in walk([tile]) if isinstance(s, Nest) and isinstance(s.plan, ThreadMapping)}
    partial = {b for nest, plan in plans.items() if plan.distributed and not plan.all_gather for b in nest.writes}
    slots = {statement.slots for statement in walk([tile]) if isinstance(statement, NextEpoch)}
    unordered = (partial - slots) | (in_global_memory & tile.writes.keys())
    for buffer in filter(unordered.__contains__, tile.reads):
        yield f"one block reads what another writes to '{buffer.hint}'"


def _unordered(block: Block, pending: Footprint, level: Level) -> Generator[Buffer, None, Footprint]:
    """`pending` is what may have been accessed since the last barrier. Returns that after `block`."""
    for statement in block:
        flows, inside = is_control_flow(statement, level), level_inside(statement, level)
        own = Footprint.of_header(statement) if flows else Footprint.of(statement)
        yield from pending.hazards(own)
        pending = Footprint() if is_barrier(statement) else pending | own
        if isinstance(statement, Branch):
            then = yield from _unordered(statement.then, pending, inside)
            pending = then | (yield from _unordered(statement.otherwise, pending, inside))
        elif flows:
            for _ in range(2):  # the second pass finds what one iteration leaves to the next
                after = yield from _unordered(statement.bodies[0], pending, inside)
                yield from after.hazards(own)
                pending |= after
    return pending
