"""How many threads and blocks run a piece of a loop, and how they share each of its nests.

A step is a chain of short phases, so its time is latency. Few warps with many terms each beat many warps with few:
every warp pays for the shuffles, the barrier and whatever follows the reduction.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from onnxloop.graph import scalar
from onnxloop.graph.scalar import FLOAT32, Expr, index
from onnxloop.graph.symbolic import TYPICAL_SIZE, Symbol, at_most, ceildiv, estimate, product, stride_of
from onnxloop.kernels.cost import cost_of, counters_of, weight_bytes, weights_in, work
from onnxloop.kernels.cuda.blocking import ONE_THREAD, Team, chain
from onnxloop.kernels.cuda.mapping import WARP, Exchange, Kept, Spread, block_nests, kept, parts_for, positions
from onnxloop.kernels.ir import Buffer, Nest, TileLoop, While, address_of, buffer_of, extent, walk
from onnxloop.kernels.reductions import phases
from onnxloop.kernels.transforms.packing import is_packable

_FEW_THREADS, _USUAL_THREADS, _MOST_THREADS = 128, 256, 512
_MOST_BLOCKS = 32
_BLOCKS_FOR_WORK = 16  # of a team that divides arithmetic, and not just weights
_SHARED_WEIGHTS = 2**15  # bytes; a team divides a product from this size on
_SHARED_WORK = 40_000
_EXCHANGE_WORK = 100_000  # what one block does in the time of an exchange
_FILLING_PIECES = 64  # so many blocks keep a card busy
_SHUFFLE_WORK = 16  # a thread's share of a reduction is at least this
_COMPARISON = 3  # of a largest element, which cannot have several accumulators
_RESIDENT = 144  # registers of a thread for the weights of products
_RESIDENT_SCALARS = 24  # and for biases and the like
_VECTOR = 4
_ACCUMULATORS = 4
_MOST_ROUNDS = 8  # each holds its addresses in registers
_AWAITED_WORDS = 4
_COLUMN_PARTS = 8  # each reads a cache line of its own


class Layout(NamedTuple):
    team: Team
    plans: dict[Nest, Spread]


class Piece:
    """One piece of a tile that blocks run. Each block of a team repeats all but the large reductions."""

    def __init__(self, tile: TileLoop, home: dict[Buffer, TileLoop | None]):
        self.tile, self.tiles, inside = tile, chain(tile), set(walk([tile]))
        self.body = self.tiles[-1].body
        self.private = [buffer for buffer in tile.buffers if home.get(buffer) in inside]
        self.nests = [*block_nests(self.body)]
        in_steps = {inner for steps in walk(self.body) if isinstance(steps, While) for inner in walk([steps])}
        self.repeated = [nest for nest in self.nests if nest in in_steps]
        alone = any(buffer not in self.private for buffer in tile.writes if buffer in tile.reads)
        self.large = [nest for nest in self.repeated if _is_divisible(nest) and not alone]
        writers = Counter(buffer_of(target) for statement in walk(self.body) for target in statement.stores)
        self.results = [  # that nothing in the tile reads or overwrites, so any block can deliver them
            nest
            for nest in self.body
            if isinstance(nest, Nest) and all(b not in tile.reads and writers[b] == 1 for b in nest.writes)
        ]

    def layout(self) -> Layout:
        """The smallest team whose registers hold the weights."""
        threads = self._threads()
        wider = [count for count in (_USUAL_THREADS, _MOST_THREADS) if count > threads]
        teams = [Team(count) for count in (threads, *wider)]
        if self.large:
            teams += [Team(threads, blocks) for blocks in (2, 4, 8)]
            teams += [Team(max(threads, _USUAL_THREADS), blocks) for blocks in (8, 16, _MOST_BLOCKS)]
            teams += [Team(_MOST_THREADS, _MOST_BLOCKS)]
        fewest = 1 if all(map(_has_large_weights, self.large)) else _BLOCKS_FOR_WORK
        for team in (team for team in teams if team.blocks >= fewest):
            plans = self._plans(team)
            if all(plans[nest].resident for nest in self.repeated if _has_large_weights(nest)):
                return self._finished(team, plans)
        return self._finished(teams[-1], {nest: self._spread(nest, teams[-1]) for nest in self.nests})

    def one_block(self) -> Layout:
        return self._finished(team := Team(_MOST_THREADS), self._plans(team))

    def one_block_is_faster(self) -> Expr:
        """A test of sizes for the host, where only they decide whether a team pays."""
        total = work(self.large)
        counted = any(isinstance(statement, While) and statement.count for statement in walk(self.body))
        if isinstance(total, int) or not total.symbols <= self.tile.symbols or counted:
            return scalar.FALSE
        if any(map(_has_large_weights, self.large)):
            return scalar.FALSE
        pieces = product(extent(tile.index) for tile in self.tiles)
        return (index(total) <= _EXCHANGE_WORK * len(self.large)) | (index(pieces) >= _FILLING_PIECES)

    def _threads(self) -> int:
        wanted = [s.trips for s in walk(self.body) if isinstance(s, TileLoop) and s.plan == ONE_THREAD]
        for nest in self.repeated or self.nests:
            wanted.append(min(nest.trips * _parts(nest, WARP), _FEW_THREADS))
            if not isinstance(total := work([nest]), int):
                wanted.append(_USUAL_THREADS)
            elif nest not in self.large:
                wanted += [nest.trips, total // _FEW_THREADS]
        return min(max(1 << (max(wanted, default=1) - 1).bit_length(), WARP), _MOST_THREADS)

    def _spread(self, nest: Nest, team: Team) -> Spread:
        """A thread of a wide product walks the axes of unknown length itself, so that its weights stay the same."""
        divided = team.blocks > 1 and (nest in self.large or nest in self.results)
        workers = team.threads * (team.blocks if divided else 1)
        unknown = tuple(axis for axis in nest.axes if not isinstance(extent(axis), int))
        wide = weight_bytes(nest) and estimate(positions(nest, unknown)) >= WARP
        serial = nest.serial or (unknown if wide else ())
        likely = estimate(positions(nest, (*serial, *unknown)))
        if not set(serial).issuperset(unknown):  # probably a length, or else a small batch
            likely *= TYPICAL_SIZE if likely == 1 else 4
        most = workers // max(likely, 1)
        parts = _parts(nest, min(most, _COLUMN_PARTS) if unknown and _reads_columns(nest) else most)
        copies = all(value.op == "load" for value in nest.values) and not (divided or unknown or serial)
        rounds = -(-nest.trips // workers) if copies else 1
        return Spread(
            parts,
            serial,
            divided,
            accumulators=_ACCUMULATORS if len(nest.reductions) <= 2 else 1,
            rounds=rounds if rounds <= _MOST_ROUNDS else 1,
        )

    def _plans(self, team: Team) -> dict[Nest, Spread]:
        """With the weights of as many products as fit the registers, the largest first."""
        plans = {nest: self._vectorized(nest, self._spread(nest, team)) for nest in self.nests}
        held: set[Kept] = set()
        for nest in sorted(self.repeated, key=weight_bytes, reverse=True):
            weights = [(load, {r.data[1]}) for group in phases(nest) for r in group for load in weights_in(r)]
            loads = tuple(load for load, counter in weights if self._can_stay(nest, plans[nest], team, load, counter))
            plan = self._vectorized(nest, replace(plans[nest], resident=tuple(dict.fromkeys(loads))))
            more = held | {kept(nest, plan, load) for load in loads}
            if _registers(more) <= min(_spare_registers(team), _RESIDENT):
                plans[nest], held = plan, more
        return plans

    def _finished(self, team: Team, plans: dict[Nest, Spread]) -> Layout:
        """Without blocks that would have no share, and with single weights in the registers that are left."""
        busy = [positions(nest, plans[nest].serial) * plans[nest].parts for nest in self.large]
        if team.blocks > 1 and all(isinstance(count, int) for count in busy):
            needed = max(estimate(ceildiv(count, team.threads)) for count in busy)
            team = replace(team, blocks=min(max(needed, 2), team.blocks))
        for nest in self.large if team.blocks > 1 else ():
            plans[nest] = replace(plans[nest], exchange=_exchange(nest, plans[nest], team))
        held = {kept(nest, plan, load) for nest, plan in plans.items() for load in plan.resident}
        room = min(_registers(held) + _RESIDENT_SCALARS, _spare_registers(team))
        for nest in self.repeated:
            loads = [load for load in nest.loads if self._can_stay(nest, plans[nest], team, load, set())]
            if _registers(more := held | {kept(nest, plans[nest], load) for load in loads}) <= room:
                plans[nest], held = replace(plans[nest], resident=(*plans[nest].resident, *loads)), more
        return Layout(team, plans)

    def _can_stay(self, nest: Nest, plan: Spread, team: Team, load: Expr, counters: set[Symbol]) -> bool:
        """Whether it is a weight of which each thread reads the same elements in every step."""
        workers = team.threads * (team.blocks if plan.divided else 1)
        fixed = {*(tile.index for tile in self.tiles), *counters, *set(nest.axes).difference(plan.serial)}
        return (
            is_packable(load) and load.symbols <= fixed and at_most(positions(nest, plan.serial) * plan.parts, workers)
        )

    def _vectorized(self, nest: Nest, plan: Spread) -> Spread:
        """Shared memory gives a thread several neighbouring terms for about the price of one."""
        terms = [
            (load, k) for load in nest.loads if load not in plan.resident for k in counters_of(nest) & load.symbols
        ]
        near = all(buffer_of(load) in self.private and stride_of(address_of(load), k) == 1 for load, k in terms)
        return replace(plan, vector=_VECTOR if near else 1)


def _parts(nest: Nest, most: int) -> int:
    counters = counters_of(nest)
    each = sum(cost_of(expr) for expr in scalar.walk(*nest.values) if not counters.isdisjoint(expr.symbols))
    each += sum(_COMPARISON for reduction in nest.reductions if reduction.data[0] != "sum")
    known = all(isinstance(extent(counter), int) for counter in counters)
    return parts_for(nest, most, max(_SHUFFLE_WORK // max(each, 1), 2) if known else 2)


def _exchange(nest: Nest, plan: Spread, team: Team) -> Exchange:
    batch = min(-(-nest.trips // team.threads), _AWAITED_WORDS // len(set(nest.values)))
    all_busy = at_most(team.threads * (team.blocks - 1) + 1, positions(nest, plan.serial) * plan.parts)
    return Exchange(max(batch, 1), not (all_busy and all(at_most(1, extent(axis)) for axis in plan.serial)))


def _spare_registers(team: Team) -> int:
    return min(2**16 // team.threads, 255) - 48


def _registers(weights: set[Kept]) -> int:
    return sum(part.length * max(part.load.dtype.itemsize // 4, 1) for part in weights)


def _has_large_weights(nest: Nest) -> bool:
    return weight_bytes(nest) >= _SHARED_WEIGHTS


def _is_divisible(nest: Nest) -> bool:
    heavy = _has_large_weights(nest) or (weight_bytes(nest) < 4096 and estimate(work([nest])) >= _SHARED_WORK)
    return heavy and bool(nest.reductions) and nest.trips >= WARP and all(v.dtype == FLOAT32 for v in nest.values)


def _reads_columns(nest: Nest) -> bool:
    terms = [load for load in nest.loads if not is_packable(load) and not load.symbols.isdisjoint(counters_of(nest))]
    return any(stride_of(address_of(load), nest.axes[-1]) == 1 for load in terms)
