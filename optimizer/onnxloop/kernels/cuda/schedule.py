"""All decisions for a GPU, made before any text is written."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from onnxloop.graph import scalar
from onnxloop.graph.scalar import FLOAT32, Expr
from onnxloop.graph.symbolic import (
    TYPICAL_SIZE,
    Dim,
    Shape,
    Symbol,
    at_most,
    ceildiv,
    estimate,
    minimum,
    product,
    slope,
)
from onnxloop.kernels.cost import counters_of, weight_bytes, weights_in, work
from onnxloop.kernels.cuda.blocking import ONE_THREAD, WHOLE_GRID, Team, block_for_gpu, chain
from onnxloop.kernels.cuda.scan import with_scans
from onnxloop.kernels.ir import Block, Buffer, Nest, Program, Statement, Steps, Tile, address_of, extent, walk
from onnxloop.kernels.packing import Digit, Packer, is_packable, split, whole
from onnxloop.kernels.render import phases
from onnxloop.kernels.tiling import homes

WARP = 32
_THREADS = 512
_RESIDENT = 80  # weights that a thread keeps in registers
_SHARED_WEIGHTS = 2**15  # bytes; a team divides a product from this size on
_SHARED_WORK = 40_000
_ROWS = 8  # of a product outside loops, for each thread


@dataclass(frozen=True)
class Spread:
    """How a nest's positions are dealt to threads."""

    parts: int = 1  # neighbouring threads that share each reduction
    serial: tuple[Symbol, ...] = ()  # axes that each thread walks itself
    divided: bool = False  # among the blocks of a team, which then exchange the results
    resident: tuple[Expr, ...] = ()  # loads of weights that stay in registers


def schedule(program: Program) -> Program:
    body, packer = block_for_gpu(program.body), Packer()
    body = with_scans(body, homes(body))
    stops = (steps.stop.symbols for steps in walk(program.body) if isinstance(steps, Steps))
    planner = _Planner(packer, homes(body), frozenset().union(*stops))
    return replace(
        program, body=planner.on_grid(body), setup=tuple(replace(nest, plan=Spread()) for nest in packer.setup)
    )


def block_nests(block: Block) -> Iterator[Nest]:
    """The nests that a whole block works on."""
    for statement in block:
        if isinstance(statement, Nest):
            yield statement
        elif getattr(statement, "plan", None) != ONE_THREAD:
            for inner in statement.blocks:
                yield from block_nests(inner)


class Kept(NamedTuple):
    """Equal for loads that put the same weights into the same threads."""

    load: Expr
    sizes: Shape
    parts: int
    divided: bool

    @property
    def registers(self) -> int:
        return estimate(ceildiv(self.sizes[-1], self.parts))


def counter_of(nest: Nest, load: Expr) -> Symbol:
    return next(reduction.data[1] for reduction in nest.reductions if reduction.data[1] in load.symbols)


def kept(nest: Nest, plan: Spread, load: Expr) -> Kept:
    axes = [*(axis for axis in nest.axes if axis not in plan.serial), counter_of(nest, load)]
    canonical = scalar.substitute(load, {axis: _numbered(position).dim for position, axis in enumerate(axes)})
    return Kept(canonical, tuple(map(extent, axes)), plan.parts, plan.divided)


@cache
def _numbered(_: int) -> Symbol:
    return Symbol()


def _parts(nest: Nest, positions: int, workers: int) -> int:
    longest = max((estimate(extent(reduction.data[1])) for reduction in nest.reductions), default=1)
    parts = 1
    while parts < WARP and positions * parts * 2 <= workers and parts * 2 * 2 <= longest:
        parts *= 2
    return parts


class _Planner:
    def __init__(self, packer: Packer, home: dict[Buffer, Tile | None], lengths: frozenset[Symbol]):
        self.packer, self.home, self.lengths = packer, home, lengths

    def on_grid(self, block: Block) -> Block:
        return tuple(map(self._on_grid, block))

    def _on_grid(self, statement: Statement) -> Statement:
        if isinstance(statement, Tile):
            return statement if statement.plan == WHOLE_GRID else self._tile(statement)
        if not isinstance(statement, Nest):
            return statement.with_blocks(self.on_grid)
        rows = _reuse_axes(statement)
        parts = _parts(statement, 1, WARP) if (_reads_rows(statement) and not rows) or statement.trips < WARP else 1
        axes = (*rows, *(axis for axis in statement.axes if axis not in rows))
        nest = self._packed(replace(statement, axes=axes, plan=Spread(parts, statement.serial or ())))
        return _unrolled(nest, max(rows, key=self._likely_length)) if rows and parts == 1 else nest

    def _likely_length(self, axis: Symbol) -> int:
        """A size that no loop runs over may be a batch of one."""
        size = extent(axis)
        return size if isinstance(size, int) else 1 if self.lengths.isdisjoint(size.symbols) else estimate(size)

    def _packed(self, nest: Nest) -> Nest:
        return self.packer.packed(nest, partial(_reading_order, nest))

    def _tile(self, tile: Tile) -> Tile:
        inner = chain(tile)[-1]
        if inner.plan == ONE_THREAD:
            return replace(tile, plan=ONE_THREAD)
        team, plans = self._team(tile, inner.body)

        def planned(statement: Statement) -> Statement:
            if isinstance(statement, Nest) and statement in plans:
                return self._packed(replace(statement, plan=plans[statement]))
            return statement.with_blocks(lambda block: map(planned, block))

        return replace(tile.with_blocks(lambda block: map(planned, block)), plan=team)

    def _team(self, tile: Tile, body: Block) -> tuple[Team, dict[Nest, Spread]]:
        """The fewest blocks whose registers hold the weights. Each block repeats all but the large reductions."""
        nests = [*block_nests(body)]
        in_steps = {inner for steps in walk(body) if isinstance(steps, Steps) for inner in walk([steps])}
        repeated = [nest for nest in nests if nest in in_steps]
        inside = set(walk([tile]))
        alone = any(self.home.get(buffer) not in inside for buffer in tile.writes if buffer in tile.reads)
        large = [nest for nest in repeated if _is_divisible(nest) and not alone]
        wanted = [nest.trips * _parts(nest, 1, WARP) for nest in repeated or nests]
        wanted += [s.trips for s in walk(body) if isinstance(s, Tile) and s.plan == ONE_THREAD]
        threads = min(max(1 << (max(wanted, default=1) - 1).bit_length(), WARP), _THREADS)

        pieces = {inner.index for inner in chain(tile)}

        def plans(blocks: int) -> dict[Nest, Spread]:
            return {nest: _spread(nest, threads, blocks if nest in large else 1) for nest in nests}

        fewest = 8 if any(not _has_large_weights(nest) for nest in large) else 1
        for blocks in (n for n in (1, 2, 4, 8, 16, 32) if n >= fewest and (large or n == 1)):
            chosen = plans(blocks)
            chosen |= {nest: _keeping(nest, chosen[nest], Team(threads, blocks), pieces) for nest in repeated}
            weights = {kept(nest, plan, load) for nest, plan in chosen.items() for load in plan.resident}
            holds_all = all(chosen[nest].resident or not _has_large_weights(nest) for nest in large)
            if holds_all and sum(part.registers for part in weights) <= _RESIDENT:
                return Team(threads, blocks), chosen
        return Team(threads, 32 if large else 1), plans(32 if large else 1)


def _reads_rows(nest: Nest) -> bool:
    """Whether its reductions run along memory, other than through weights."""
    loads = [load for load in nest.loads if not is_packable(load)]
    return any(slope(address_of(load), counter) == 1 for load in loads for counter in counters_of(nest))


def _has_large_weights(nest: Nest) -> bool:
    return weight_bytes(nest) >= _SHARED_WEIGHTS


def _is_divisible(nest: Nest) -> bool:
    heavy = _has_large_weights(nest) or (weight_bytes(nest) < 4096 and estimate(work([nest])) >= _SHARED_WORK)
    return heavy and bool(nest.reductions) and nest.trips >= WARP and all(v.dtype == FLOAT32 for v in nest.values)


def _spread(nest: Nest, threads: int, blocks: int) -> Spread:
    """A thread of a wide product walks the axes of unknown length itself, so that its weights stay the same."""
    unknown = tuple(axis for axis in nest.axes if not isinstance(extent(axis), int))
    wide = weight_bytes(nest) and estimate(_positions(nest, unknown)) >= WARP
    serial = nest.serial or (unknown if wide else ())
    positions = estimate(_positions(nest, (*serial, *unknown)))
    if not set(serial).issuperset(unknown):  # probably a length, or else a small batch
        positions *= TYPICAL_SIZE if positions == 1 else 4
    parts = _parts(nest, positions, threads * blocks)
    return Spread(min(parts, 8) if unknown and _reads_columns(nest) else parts, serial, blocks > 1)


def _reads_columns(nest: Nest) -> bool:
    terms = [load for load in nest.loads if not is_packable(load) and not load.symbols.isdisjoint(counters_of(nest))]
    return any(slope(address_of(load), nest.axes[-1]) == 1 for load in terms)


def _positions(nest: Nest, serial: tuple[Symbol, ...]) -> Dim:
    return product(extent(axis) for axis in nest.axes if axis not in serial)


def _keeping(nest: Nest, plan: Spread, team: Team, pieces: set[Symbol]) -> Spread:
    if not at_most(_positions(nest, plan.serial) * plan.parts, team.threads * (team.blocks if plan.divided else 1)):
        return plan
    known = pieces | set(nest.axes).difference(plan.serial)
    loads = {load: r.data[1] for group in phases(nest) for r in group for load in weights_in(r)}
    resident = tuple(load for load, counter in loads.items() if is_packable(load) and load.symbols <= {*known, counter})
    return replace(plan, resident=resident)


def _reading_order(nest: Nest, load: Expr) -> list[Digit] | None:
    """Neighbouring threads read neighbouring weights."""
    counters = [*dict.fromkeys(reduction.data[1] for reduction in nest.reductions if reduction.data[1] in load.symbols)]
    axes = [axis for axis in nest.axes if axis in load.symbols]
    if load in nest.plan.resident or len(counters) != 1 or not axes:
        return None
    outer = sorted(load.symbols - {*axes, *counters}, key=lambda symbol: symbol.key)
    high, low = split(counters[0], nest.plan.parts)
    return [*map(whole, outer), high, *map(whole, axes), *[low] * (nest.plan.parts > 1)]


def _reuse_axes(nest: Nest) -> list[Symbol]:
    """Those along which the weights of a matrix product repeat."""
    weights = [load for reduction in nest.reductions for load in weights_in(reduction)]
    rows = [axis for axis in nest.axes if all(axis not in load.symbols for load in weights)]
    return rows if len(rows) < len(nest.axes) else []


def _unrolled(nest: Nest, row: Symbol) -> Nest:
    """Each thread takes several rows, to use each weight more than once. The last row fills up what is left."""
    count = max(_ROWS // len(nest.reductions), 1)
    group = Symbol("i", limit=ceildiv(extent(row), count))
    copies = [nest.substituted({row: minimum(group.dim * count + i, extent(row) - 1)}) for i in range(count)]
    targets, values = sum((copy.targets for copy in copies), ()), sum((copy.values for copy in copies), ())
    return replace(
        nest, axes=tuple(group if axis is row else axis for axis in nest.axes), targets=targets, values=values
    )
