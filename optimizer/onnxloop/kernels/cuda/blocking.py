"""Which part of a GPU runs each piece of a loop: one thread, one block, or a team of blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnxloop.graph import scalar
from onnxloop.graph.scalar import Expr
from onnxloop.graph.symbolic import Shape, Symbol, at_most, estimate, product
from onnxloop.kernels.cost import counters_of, weight_bytes, work
from onnxloop.kernels.ir import (
    Block,
    Branch,
    Buffer,
    Check,
    Nest,
    Role,
    Statement,
    Steps,
    Tile,
    buffer_of,
    extent,
    walk,
)
from onnxloop.kernels.tiling import Cut, enclosed, homes, state_axes, tile

_THREAD_ELEMENTS = 400  # of private buffers; most are not live at once
_THREAD_STATE = 64
_THREAD_WORK = 1500  # a step
_BLOCK_STATE = 8192
_STAGED_ELEMENTS = 4096  # of inputs, fetched for several steps at once


@dataclass(frozen=True)
class Team:
    """What runs one piece of a tile."""

    threads: int
    blocks: int = 1


ONE_THREAD = Team(1)
WHOLE_GRID = Team(0)


def chain(tile: Tile) -> list[Tile]:
    """`tile` and the parallel tiles that are all that it holds; their pieces are numbered as one."""
    inner = tile.body[0]
    return [tile, *chain(inner)] if len(tile.body) == 1 and isinstance(inner, Tile) and inner.parallel else [tile]


def block_for_gpu(body: Block) -> Block:
    """Each loop is cut wherever it is independent. Tiles that fit one thread say so; `schedule` sizes the others."""
    decided_on_device = {inner for s in walk(body) if isinstance(s, Branch) and s.loads for inner in walk([s])}
    counts = {statement.count for statement in walk(body) if isinstance(statement, Steps)}

    def joins(statement: Statement) -> bool:
        carries = any(buffer.role is Role.STATE for buffer in statement.buffers)
        return carries and isinstance(statement, Nest | Steps) and counts.isdisjoint(statement.symbols)

    def cuts(block: Block, _: tuple[Tile, ...]) -> Iterator[Cut]:
        for steps in block:
            if isinstance(steps, Steps) and steps not in decided_on_device:
                yield from (Cut(steps, nest, axis, 1, joins) for nest, axis, _ in state_axes(steps))

    def whole_loops(block: Block) -> Block:
        for statement in block:
            if isinstance(statement, Steps) and _fits_a_team(statement):
                return whole_loops(enclosed(block, statement, joins))
        return tuple(s.with_blocks(whole_loops) if isinstance(s, Branch) and not s.loads else s for s in block)

    body = whole_loops(tile(body, cuts))
    return _assigned(body, homes(body))


def _fits_a_team(steps: Steps) -> bool:
    """If not, its state is large or of unknown size, and the whole grid works on each step."""
    states = [product(buffer.shape) for buffer in steps.writes if buffer.role is Role.STATE]
    return at_most(sum(states), _BLOCK_STATE) or any(isinstance(s, Nest) and weight_bytes(s) for s in walk([steps]))


def _assigned(block: Block, home: dict[Buffer, Tile | None]) -> Block:
    def assign(statement: Statement) -> Statement:
        if not isinstance(statement, Tile):
            return statement.with_blocks(lambda inner: map(assign, inner))
        if _fits_a_thread(statement, [buffer for buffer, tile in home.items() if tile in set(walk([statement]))]):
            return replace(statement, plan=ONE_THREAD)
        return statement.with_blocks(lambda inner: _staged(tuple(map(assign, inner))))

    return tuple(map(assign, block))


def _fits_a_thread(tile: Tile, private: list[Buffer]) -> bool:
    inner = [*walk(tile.body)]
    if any(isinstance(statement, Tile) for statement in inner):
        return False
    loops = [statement for statement in inner if isinstance(statement, Steps)]
    states = {buffer for buffer in private if buffer.role is Role.STATE}
    return (
        at_most(sum(product(buffer.shape) for buffer in private), _THREAD_ELEMENTS)
        and at_most(sum(product(buffer.shape) for buffer in states), _THREAD_STATE)
        and all(at_most(work([s]), _THREAD_WORK) for s in inner if isinstance(s, Nest))
        and all(estimate(work(steps.body)) <= _THREAD_WORK for steps in loops)
    )


def _staged(block: Block) -> Block:
    """A barrier ends each phase of a step, so a load from far away is never hidden. Fetch many steps' worth at once."""
    return tuple(part for s in block for part in (_staged_steps(s) if isinstance(s, Steps) else [s]))


def _staged_steps(steps: Steps) -> Block:
    rows = _rows_read(steps)
    each = sum(estimate(product(map(extent, axes))) for axes in rows.values())
    if not 0 < each <= _STAGED_ELEMENTS // 4:
        return (steps,)
    copies: dict[Shape, Nest] = {}  # loads of one shape share a nest, so that they are in flight together
    moves = {}
    for load, axes in rows.items():
        shape = (steps.stop.data, *map(extent, axes))
        nest = copies.get(shape) or Nest(tuple(Symbol("i", limit=size) for size in shape), (), ())
        buffer, at = Buffer("staged", load.dtype, shape), tuple(axis.dim for axis in nest.axes)
        source = scalar.substitute(load, dict(zip((steps.counter, *axes), at, strict=True)))
        copies[shape] = Nest(nest.axes, (*nest.targets, buffer(at)), (*nest.values, source))
        moves[load] = buffer(tuple(axis.dim for axis in (steps.counter, *axes)))
    fed = steps.with_exprs(scalar.rewriter(lambda expr: moves.get(expr, expr)))
    cut = Cut(fed, fed, fed.counter, min(_STAGED_ELEMENTS // each, 64))
    return tile((*copies.values(), fed), lambda block, _: [cut] if fed in block else [], frozenset(steps.buffers))


def _rows_read(steps: Steps) -> dict[Expr, list[Symbol]]:
    """The loads that depend on the step alone, each with the axes that it runs over within the step."""
    guarded = any(isinstance(statement, Check) and not statement.loads for statement in steps.body)
    if steps.count or steps.loads or guarded or at_most(steps.stop.data, 4):
        return {}
    rows = {}
    for nest in (statement for statement in steps.body if isinstance(statement, Nest)):
        for load in nest.loads:
            axes = [
                axis for axis in (*nest.axes, *sorted(counters_of(nest), key=lambda k: k.key)) if axis in load.symbols
            ]
            fixed = all(isinstance(extent(axis), int) for axis in axes) and not scalar.lookups(load)
            if fixed and steps.counter in load.symbols and buffer_of(load) not in steps.writes:
                rows[load] = axes
    return rows
