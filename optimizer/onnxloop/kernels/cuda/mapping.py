"""Thread mappings: how the positions of a nest, and the terms of its reductions, are dealt to threads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from onnxloop.graph import scalar
from onnxloop.graph.scalar import Expr
from onnxloop.graph.symbolic import Dim, Shape, Symbol, ceildiv, estimate, product
from onnxloop.kernels.cost import counters_of
from onnxloop.kernels.cuda.blocking import ONE_THREAD
from onnxloop.kernels.ir import Block, Nest, Plan, extent

WARP = 32


@dataclass(frozen=True)
class Exchange:
    """How each block of a team gets all results of a divided nest."""

    batch: int  # positions that a thread waits for at once
    roll_call: bool  # a block may have no share, and must still tell the others how far it has come


@dataclass(frozen=True)
class Spread(Plan):
    """The plan of a nest that a block or the grid runs."""

    parts: int = 1  # neighbouring threads that share each reduction
    serial: tuple[Symbol, ...] = ()  # axes that each thread walks itself
    divided: bool = False  # among the blocks of a team
    exchange: Exchange | None = None
    resident: tuple[Expr, ...] = ()  # loads of weights that stay in registers
    vector: int = 1  # neighbouring terms that a thread takes together, so that their loads merge
    accumulators: int = 1  # of each sum, so that an addition need not wait for the one before it
    rounds: int = 1  # positions of each thread that are unrolled, so that their loads overlap

    def vector_for(self, terms: int) -> int:
        return 1 if terms % self.parts else math.gcd(self.vector, terms // self.parts)

    def accumulators_for(self, terms: Dim) -> int:
        return self.accumulators if isinstance(terms, int) and terms >= 2 * self.accumulators * self.parts else 1


def positions(nest: Nest, serial: tuple[Symbol, ...]) -> Dim:
    return product(extent(axis) for axis in nest.axes if axis not in serial)


def parts_for(nest: Nest, most: int, fewest_terms: int) -> int:
    longest = max((estimate(extent(counter)) for counter in counters_of(nest)), default=1)
    parts = 1
    while parts * 2 <= min(most, WARP, longest // fewest_terms):
        parts *= 2
    return parts


def block_nests(block: Block) -> Iterator[Nest]:
    """The nests that a whole block works on."""
    for statement in block:
        if isinstance(statement, Nest):
            yield statement
        elif getattr(statement, "plan", None) != ONE_THREAD:
            for inner in statement.bodies:
                yield from block_nests(inner)


class Kept(NamedTuple):
    """Equal for loads that put the same weights into the same threads."""

    load: Expr
    sizes: Shape
    parts: int
    divided: bool
    vector: int
    length: int  # in each thread


def counter_of(nest: Nest, load: Expr) -> Symbol | None:
    return next(iter(counters_of(nest) & load.symbols), None)


def kept(nest: Nest, plan: Spread, load: Expr) -> Kept:
    counter = counter_of(nest, load)
    axes = [axis for axis in (*nest.axes, counter) if axis and axis not in plan.serial]
    canonical = scalar.substitute(load, {axis: _numbered(position).dim for position, axis in enumerate(axes)})
    vector, length = (plan.vector, estimate(ceildiv(extent(counter), plan.parts))) if counter else (0, 1)
    return Kept(canonical, tuple(map(extent, axes)), plan.parts, plan.divided, vector, length)


@cache
def _numbered(_: int) -> Symbol:
    return Symbol()
