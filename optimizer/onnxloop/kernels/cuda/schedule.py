"""All decisions for a GPU, made before any text is written."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from onnxloop.graph import scalar
from onnxloop.graph.scalar import FLOAT32, Expr
from onnxloop.graph.symbolic import Symbol, at_most, ceildiv, estimate, minimum, product, slope
from onnxloop.kernels.cost import weight_bytes, weights_in, work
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
    planner = _Planner(packer, homes(body))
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


def resident_key(nest: Nest, load: Expr) -> tuple[object, ...]:
    """Equal for loads that put the same weights into the same threads."""
    axes = [axis for axis in nest.axes if axis not in nest.plan.serial]
    axes += [reduction.data[1] for reduction in nest.reductions if reduction.data[1] in load.symbols][:1]
    canonical = scalar.substitute(load, {axis: _CANONICAL[position].dim for position, axis in enumerate(axes)})
    return canonical, nest.plan.parts, nest.plan.divided, *map(extent, axes)


_CANONICAL = [Symbol() for _ in range(16)]


def _parts(nest: Nest, positions: int, workers: int) -> int:
    longest = max((estimate(extent(reduction.data[1])) for reduction in nest.reductions), default=1)
    parts = 1
    while parts < WARP and positions * parts * 2 <= workers and parts * 2 * 2 <= longest:
        parts *= 2
    return parts


class _Planner:
    def __init__(self, packer: Packer, home: dict[Buffer, Tile | None]):
        self.packer, self.home = packer, home

    def on_grid(self, block: Block) -> Block:
        return tuple(map(self._on_grid, block))

    def _on_grid(self, statement: Statement) -> Statement:
        if isinstance(statement, Tile):
            return statement if statement.plan == WHOLE_GRID else self._tile(statement)
        if not isinstance(statement, Nest):
            return statement.with_blocks(self.on_grid)
        loads = [load for load in statement.loads if not is_packable(load)]
        counters = [reduction.data[1] for reduction in statement.reductions]
        by_rows = any(slope(address_of(load), k) == 1 for load in loads for k in counters) and not _reuse_axis(
            statement
        )
        parts = _parts(statement, 1, WARP) if by_rows or statement.trips < WARP else 1
        return _unrolled(self._packed(replace(statement, plan=Spread(parts, statement.serial or ()))))

    def _packed(self, nest: Nest) -> Nest:
        return self.packer.packed(nest, partial(_reading_order, nest))

    def _tile(self, tile: Tile) -> Tile:
        inner = chain(tile)[-1]
        if inner.plan == ONE_THREAD:
            return replace(tile, plan=ONE_THREAD)
        team, plans = self._team(tile, inner.body)

        def planned(statement: Statement) -> Statement:
            if statement in plans:
                return self._packed(replace(statement, plan=plans[statement]))  # type: ignore[call-arg, arg-type]
            return statement.with_blocks(lambda block: map(planned, block))

        return replace(tile.with_blocks(lambda block: map(planned, block)), plan=team)

    def _team(self, tile: Tile, body: Block) -> tuple[Team, dict[Statement, Spread]]:
        """The fewest blocks whose registers hold the weights. Each block repeats all but the large reductions."""
        nests = [*block_nests(body)]
        repeated = [nest for steps in walk(body) if isinstance(steps, Steps) for nest in block_nests(steps.body)]
        inside = set(walk([tile]))
        alone = any(self.home.get(buffer) not in inside for buffer in tile.writes if buffer in tile.reads)
        large = [nest for nest in repeated if _is_divisible(nest) and not alone]
        wanted = [nest.trips * _parts(nest, 1, WARP) for nest in repeated or nests]
        wanted += [s.trips for s in walk(body) if isinstance(s, Tile) and s.plan == ONE_THREAD]
        threads = min(max(1 << (max(wanted, default=1) - 1).bit_length(), WARP), _THREADS)

        def plans(blocks: int, resident: bool) -> dict[Statement, Spread]:
            return {
                nest: _spread(nest, threads, blocks if nest in large else 1, resident and nest in repeated)
                for nest in nests
            }

        fewest = 8 if any(not weight_bytes(nest) for nest in large) else 1
        for blocks in (n for n in (1, 2, 4, 8, 16) if n >= fewest and (large or n == 1)):
            if _registers(chosen := plans(blocks, resident=True)) <= _RESIDENT and _holds_all(chosen, large):
                return Team(threads, blocks), chosen
        return Team(threads, 32 if large else 1), plans(32 if large else 1, resident=False)


def _is_divisible(nest: Nest) -> bool:
    heavy = weight_bytes(nest) >= _SHARED_WEIGHTS or (not weight_bytes(nest) and estimate(work([nest])) >= _SHARED_WORK)
    return heavy and bool(nest.reductions) and nest.trips >= WARP and all(v.dtype == FLOAT32 for v in nest.values)


def _spread(nest: Nest, threads: int, blocks: int, resident: bool) -> Spread:
    fixed = [axis for axis in nest.axes if isinstance(extent(axis), int)]
    wide = weight_bytes(nest) and estimate(product(map(extent, fixed))) >= WARP
    serial = nest.serial or (
        tuple(axis for axis in nest.axes if axis not in fixed) if wide and nest.serial is None else ()
    )
    positions = product(extent(axis) for axis in nest.axes if axis not in serial)
    parts = _parts(nest, estimate(positions), threads * blocks)
    spread = Spread(parts, serial, blocks > 1)
    if not resident or not at_most(positions * parts, threads * blocks):
        return spread
    outermost = [reduction for group in phases(nest) for reduction in group]
    loads = {load: reduction.data[1] for reduction in outermost for load in weights_in(reduction)}
    others = {reduction.data[1] for reduction in nest.reductions if reduction not in outermost} | set(serial)
    kept = [
        load
        for load, counter in loads.items()
        if is_packable(load) and others.isdisjoint(load.symbols) and estimate(extent(counter)) % parts == 0
        if all(symbol.name != "step" for symbol in load.symbols)
    ]
    return replace(spread, resident=tuple(kept))


def _registers(plans: dict[Statement, Spread]) -> int:
    keys = {
        resident_key(replace(nest, plan=plan), load)
        for nest, plan in plans.items()
        if isinstance(nest, Nest)
        for load in plan.resident
    }
    return sum(key[-1] // key[1] for key in keys)  # type: ignore[misc, operator]


def _holds_all(plans: dict[Statement, Spread], large: list[Nest]) -> bool:
    return all(plans[nest].resident or not weight_bytes(nest) for nest in large)


def _reading_order(nest: Nest, load: Expr) -> list[Digit] | None:
    """Neighbouring threads read neighbouring weights."""
    counters = [*dict.fromkeys(reduction.data[1] for reduction in nest.reductions if reduction.data[1] in load.symbols)]
    axes = [axis for axis in nest.axes if axis in load.symbols]
    if load in nest.plan.resident or len(counters) != 1 or not axes:
        return None
    outer = sorted(load.symbols - {*axes, *counters}, key=lambda symbol: symbol.key)
    high, low = split(counters[0], nest.plan.parts)
    return [*map(whole, outer), high, *map(whole, axes), *[low] * (nest.plan.parts > 1)]


def _reuse_axis(nest: Nest) -> Symbol | None:
    """The longest axis along which all weights repeat."""
    loads = [
        e
        for r in nest.reductions
        for e in scalar.walk(r)
        if e.op == "load" and nest.axes and nest.axes[-1] in e.symbols
    ]
    shared = [load for load in loads if load.data[0].role.name in ("WEIGHT", "PACKED")]
    rows = [axis for axis in nest.axes[:-1] if shared and all(axis not in load.symbols for load in shared)]
    return max(rows, key=lambda axis: estimate(extent(axis)), default=None)


def _unrolled(nest: Nest) -> Nest:
    """Each thread takes several rows, to use each weight more than once. The last row fills up what is left."""
    row, count = _reuse_axis(nest), _ROWS // max(len(nest.reductions), 1)
    if row is None or count < 2 or nest.plan.parts > 1 or nest.serial is not None:
        return nest
    group = Symbol("i", limit=ceildiv(extent(row), count))
    copies = [nest.substituted({row: minimum(group.dim * count + i, extent(row) - 1)}) for i in range(count)]
    axes = tuple(group if axis is row else axis for axis in nest.axes)
    return replace(
        nest, axes=axes, targets=sum((c.targets for c in copies), ()), values=sum((c.values for c in copies), ())
    )
