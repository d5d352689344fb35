"""Which axes a CPU cuts: rows for threads, then steps so that what is hoisted stays in cache, then channels."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from onnxloop.graph.symbolic import Dim, Symbol, at_most, estimate, product
from onnxloop.kernels.cost import arithmetic, weight_bytes, weights_in, work
from onnxloop.kernels.cpu.windows import slide_windows
from onnxloop.kernels.ir import Block, Nest, Statement, TileLoop, While, accesses, buffer_of, extent, position_of, walk
from onnxloop.kernels.transforms.tiling import Tiling, alone, state_axes, tile

ROWS = 4  # that share each weight while it is in a register
_LARGE_WEIGHTS = 3 * 2**18  # bytes that a second-level cache does not keep from step to step
_CACHED_WEIGHTS = 2**18
_STEP_BYTES = 2**17  # of hoisted results in one block of steps
_ROUND_STEPS = 24  # a multiple of every register tile's height
_PIECE = 8192  # elements, for work outside loops
_CHANNELS = 128
_LIGHT_STEP = 8192  # work for each row; below this, rows are interleaved to hide latency


def tile_for_cpu(body: Block, lanes: int) -> Block:
    return _by_columns(slide_windows(tile(body, partial(_cuts, lanes))), lanes)


def _cuts(lanes: int, block: Block, around: tuple[TileLoop, ...]) -> Iterator[Tiling]:
    loops = [statement for statement in block if isinstance(statement, While)]
    in_time = any(not piece.parallel for piece in around)
    offers = [cut for steps in loops for cut in _row_cuts(steps, lanes) if not in_time]
    offers += [cut for steps in loops for cut in _step_cuts(steps, block) if not in_time]
    offers += [cut for steps in loops for cut in _channel_cuts(steps) if in_time or len(around) < 2]
    nests = [statement for statement in block if isinstance(statement, Nest) and not in_time]
    offers += [cut for nest in sorted(nests, key=lambda nest: -estimate(work([nest]))) for cut in _nest_cuts(nest)]
    return (cut for cut in offers if not _fits(cut))


def _fits(cut: Tiling) -> bool:
    return at_most(cut.unit.stop.data if isinstance(cut.unit, While) else extent(cut.axis), cut.length)


def _is_piece(size: Dim) -> bool:
    return not isinstance(size, int) and at_most(size, _PIECE)


def _row_cuts(steps: While, lanes: int) -> Iterator[Tiling]:
    weights = sum(weight_bytes(nest) for nest in walk([steps]) if isinstance(nest, Nest))
    for nest, axis, _ in state_axes(steps):
        row = estimate(product(extent(other) for other in nest.axes if other is not axis))
        if _is_piece(extent(axis)) or (isinstance(extent(axis), int) and (row < 32 or axis is nest.axes[-1])):
            continue
        if weights > 4096:
            length = 1 if _selects_weights(steps, axis) else ROWS * (4 if weights >= _LARGE_WEIGHTS else 1)
        else:
            light = estimate(work(steps.body)) <= _LIGHT_STEP * estimate(extent(axis))
            length = lanes if row < 4 else ROWS if light and row <= 64 else 1
        yield Tiling(steps, nest, axis, length)


def _selects_weights(steps: While, axis: Symbol) -> bool:
    """Whether the axis is like a direction or a head, with weights of its own."""
    products = [nest for nest in walk([steps]) if isinstance(nest, Nest) and len(nest.axes) > 1]
    return any(
        extent(nest.axes[0]) == extent(axis) and nest.axes[0] in load.symbols
        for nest in products
        for reduction in nest.reductions
        for load in weights_in(reduction)
    )


def _step_cuts(steps: While, block: Block) -> Iterator[Tiling]:
    if steps.count or steps.loads:
        return
    rows = {buffer_of(a): position_of(a) for a in accesses([steps]) if buffer_of(a).is_scratch}
    each = sum(
        estimate(product(size for size, i in zip(buffer.shape, at, strict=True) if i != steps.counter.dim)) * 4
        for buffer, at in rows.items()
        if steps.counter.dim in at
    )
    if each:
        yield Tiling(steps, steps, steps.counter, _ROUND_STEPS * min(max(_STEP_BYTES // (each * _ROUND_STEPS), 1), 8))


def _channel_cuts(steps: While) -> Iterator[Tiling]:
    for nest, axis, _ in state_axes(steps):
        size, row = extent(axis), nest.trips // max(estimate(extent(axis)), 1)
        length = _CHANNELS if row >= 4 else 4 * _CHANNELS
        if isinstance(size, int) and size % length == 0:
            yield Tiling(steps, nest, axis, length)


def _nest_cuts(nest: Nest) -> Iterator[Tiling]:
    if not arithmetic(*nest.values) and all(buffer.is_scratch for buffer in nest.reads):
        return
    if estimate(work([nest])) < _PIECE and all(at_most(extent(axis), _PIECE) for axis in nest.axes):
        return
    shared = [weights_in(reduction) for reduction in nest.reductions]
    for position, axis in enumerate(nest.axes[: max(len(nest.axes) - 1, 1)]):
        if _is_piece(extent(axis)) or axis in (nest.serial or ()):
            continue
        inner = estimate(work([nest])) // max(nest.trips, 1) // 8 if nest.reductions else 1
        inner = max(inner, 1) * estimate(product(map(extent, nest.axes[position + 1 :])))
        length = 1 << max(_PIECE // max(inner, 1), 1).bit_length() - 1
        if any(loads and all(axis not in load.symbols for load in loads) for loads in shared):
            length = max(length, 2 * _ROUND_STEPS)
        elif any(shared):
            continue
        elif axis is nest.axes[-1]:
            length = max(length, 64)
        if not isinstance(extent(axis), int) or at_most(2 * length, extent(axis)):
            yield Tiling(nest, nest, axis, length)


def _by_columns(block: Block, lanes: int, step: Symbol | None = None) -> Block:
    """A product whose weights overflow the cache goes by columns, so that all rows use a piece while it is there.

    Threads share the pieces. In a loop, every other step takes them backwards and finds the last ones still in cache.
    """

    def cut(statement: Statement) -> Statement:
        if not isinstance(statement, Nest):
            inner = statement.counter if isinstance(statement, While) else step
            return statement.with_bodies(lambda body: _by_columns(body, lanes, inner))
        weights = weight_bytes(statement)
        if weights < _LARGE_WEIGHTS or not statement.axes or not isinstance(size := extent(statement.axes[-1]), int):
            return statement
        lengths = [length for length in range(4 * lanes, size // 2 + 1, lanes) if size % length == 0]
        fitting = [length for length in lengths if weights * length <= _CACHED_WEIGHTS * size] or lengths[:1]
        return replace(alone(statement, statement.axes[-1], fitting[-1]), serpentine=step) if fitting else statement

    return tuple(map(cut, block))
