"""All decisions for one CPU variant, made before any text is written."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from onnxloop.graph import scalar
from onnxloop.graph.scalar import Expr
from onnxloop.graph.symbolic import LARGEST_SIZE, Symbol, ceildiv, estimate, interval
from onnxloop.kernels.build.targets import Variant
from onnxloop.kernels.cost import TRANSCENDENTAL, arithmetic, cost_of, counters_of
from onnxloop.kernels.cpu.tiling import tile_for_cpu
from onnxloop.kernels.cpu.vectors import Choice, choose_vectors, is_contiguous
from onnxloop.kernels.ir import Nest, Plan, Program, Statement, extent
from onnxloop.kernels.transforms.packing import Digit, Packer, split, whole

_CHAINS = 8  # independent accumulators that keep the multipliers busy
_LONG_BODY = 100
_BUSY_REGISTERS = 12  # for accumulators, where the terms need the others


class Registers(NamedTuple):
    """What one pass through a nest's body covers."""

    rows: int = 1
    width: int = 1  # vectors
    splits: int = 1  # partial results of each reduction


@dataclass(frozen=True)
class RegisterTiling(Plan):
    axis: Symbol | None = None  # along which vectors run
    across: frozenset[Symbol] = frozenset()
    row: Symbol | None = None
    passes: tuple[Registers, ...] = (Registers(),)  # from the most rows to the fewest


def schedule(program: Program, variant: Variant) -> Program:
    packer = Packer()

    def planned(statement: Statement) -> Statement:
        if not isinstance(statement, Nest):
            return statement.with_bodies(lambda block: map(planned, block))
        packed = packer.packed(statement, partial(_reading_order, statement, variant.lanes))
        return replace(packed, plan=_plan(statement, variant))

    body = tuple(map(planned, choose_vectors(tile_for_cpu(program.body, variant.lanes), variant.lanes)))
    return replace(program, body=body, setup=tuple(replace(nest, plan=RegisterTiling()) for nest in packer.setup))


def _reading_order(nest: Nest, lanes: int, load: Expr) -> list[Digit] | None:
    choice = nest.plan_as(Choice)
    axis = next(iter(load.symbols & {choice.axis, *choice.across}), None)
    counters = [reduction.data[1] for reduction in nest.reductions if reduction.data[1] in load.symbols]
    if axis is None or (not counters and is_contiguous(load, axis) and estimate(extent(axis)) % lanes == 0):
        return None
    outer = sorted(load.symbols - {axis, *counters}, key=lambda symbol: (symbol in nest.axes, symbol.key))
    vectors, lane = split(axis, lanes)
    inner = [whole(counter) for counter in dict.fromkeys(counters) if counter is not axis]
    return [*map(whole, outer), *([vectors, *inner] if choice.axis else [*inner, vectors]), lane]


def _most(axis: Symbol) -> int:
    return int(min(interval(extent(axis))[1], LARGEST_SIZE))


def _plan(nest: Nest, variant: Variant) -> RegisterTiling:
    axis, across = nest.plan_as(Choice).axis, nest.plan_as(Choice).across
    vectors = ceildiv(_most(axis), variant.lanes) if axis else 1
    assert isinstance(vectors, int)
    if not nest.reductions:
        width = vectors if vectors <= 4 else variant.registers // (8 if arithmetic(*nest.values) < _LONG_BODY else 16)
        return RegisterTiling(axis, passes=(Registers(width=max(width, 1) if nest.serial is None else 1),))
    counters = counters_of(nest)
    inside = [expr for expr in scalar.walk(*nest.values) if not counters.isdisjoint(expr.symbols)]
    chains = sum((1 + r.data[0].startswith("arg")) * max(r.args[0].dtype.itemsize // 4, 1) for r in nest.reductions)
    room = _BUSY_REGISTERS if any(cost_of(expr) >= TRANSCENDENTAL for expr in inside) or not axis else variant.registers
    shared = [expr for expr in inside if expr.op == "load" and not expr.symbols.isdisjoint({axis, *across})]

    def reuse(row: Symbol) -> tuple[int, int]:
        return sum(row not in load.symbols for load in shared), min(_most(row), 64)

    row = max((other for other in reversed(nest.axes) if other is not axis), key=reuse, default=None)
    if row and axis and not reuse(row)[0] and vectors * chains >= _CHAINS:
        row = None

    def widest(rows: int) -> Registers:
        fitting = [w for w in range(1, min(vectors, 8) + 1) if _pressure(rows, w * chains) <= room] or [1]
        width = max(fitting, key=lambda w: _speed(rows, w, vectors, chains))
        return Registers(rows, width, min(max(_CHAINS // (rows * width * chains), 1), 4))

    heights = [rows for rows in (1, 2, 3, 4, 6, 8) if row and rows <= _most(row) and _pressure(rows, chains) <= room]
    if row is None or not heights:
        return RegisterTiling(axis, across, None, (widest(1),))
    tallest = max(heights, key=lambda rows: _speed(rows, widest(rows).width, vectors, chains, _most(row)))
    size = extent(row)
    others = [size % tallest] if isinstance(size, int) else [2, 1] if tallest > 2 else [1]
    return RegisterTiling(axis, across, row, tuple(map(widest, dict.fromkeys(filter(None, [tallest, *others])))))


def _pressure(rows: int, columns: int) -> int:
    return rows * columns + min(rows, columns) + 1


def _speed(rows: int, width: int, vectors: int, chains: int, height: int = 0) -> float:
    """Products a cycle, limited by the multipliers, their latency, or the cache; remainders count too."""

    def cycles(r: int, w: int) -> float:
        return max(r * w * chains / 2, 1.5 * w * chains + r / 2, 2) + 0.05 * (r + w * chains) + 0.3 if r and w else 0

    vectors, height = min(vectors, 840), min(height or rows, 48)
    strips = [(rows, height // rows), (height % rows, 1)]
    total = sum(n * (vectors // width * cycles(r, width) + cycles(r, vectors % width)) for r, n in strips)
    return vectors * height / total
