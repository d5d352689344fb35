"""Which axes a CPU tiles: rows for threads, then steps so that what is hoisted stays in cache, then channels."""

from collections.abc import Iterator
from functools import partial

from onnxloop.graph.symbolic import Dim, Symbol, at_most, estimate, product
from onnxloop.kernels.cost import CostModel, arithmetic, weight_bytes, weights_in, work
from onnxloop.kernels.cpu.products import goes_in_panels
from onnxloop.kernels.ir import Block, Nest, TileLoop, While, accesses, buffer_of, extent, position_of, walk
from onnxloop.kernels.transforms.tiling import Tiling, state_axes, tile

_ROWS = 4  # that share each weight while it is in a register
_ROUND_STEPS = 24  # a multiple of every register tile's height
_CHANNELS = 128
_LIGHT_STEP = 8192  # work for each row; below this, rows are interleaved to hide latency


def tile_loops(body: Block, model: CostModel) -> Block:
    return tile(body, partial(_tilings, model))


def _tilings(model: CostModel, block: Block, around: tuple[TileLoop, ...]) -> Iterator[Tiling]:
    loops = [statement for statement in block if isinstance(statement, While)]
    in_time = any(not outer.parallel for outer in around)
    offers = [tiling for steps in loops for tiling in _row_tilings(steps, model) if not in_time]
    offers += [tiling for steps in loops for tiling in _step_tilings(steps, model) if not in_time]
    offers += [tiling for steps in loops for tiling in _channel_tilings(steps) if in_time or len(around) < 2]
    nests = [statement for statement in block if isinstance(statement, Nest) and not in_time]
    offers += [
        tiling
        for nest in sorted(nests, key=lambda nest: -estimate(work([nest])))
        for tiling in _nest_tilings(nest, model)
    ]
    return (tiling for tiling in offers if not _fits(tiling))


def _fits(tiling: Tiling) -> bool:
    return at_most(tiling.unit.stop.data if isinstance(tiling.unit, While) else extent(tiling.axis), tiling.length)


def _is_tiled(size: Dim, model: CostModel) -> bool:
    return not isinstance(size, int) and at_most(size, model.tile_elements)


def _row_tilings(steps: While, model: CostModel) -> Iterator[Tiling]:
    weights = sum(weight_bytes(nest) for nest in walk([steps]) if isinstance(nest, Nest))
    for nest, axis, _ in state_axes(steps):
        row = estimate(product(extent(other) for other in nest.axes if other is not axis))
        if _is_tiled(extent(axis), model) or (isinstance(extent(axis), int) and (row < 32 or axis is nest.axes[-1])):
            continue
        if not model.is_cheap_to_reload(weights):
            length = 1 if _selects_weights(steps, axis) else _ROWS * (1 if model.stays_in_cache(weights) else 4)
        else:
            light = estimate(work(steps.body)) <= _LIGHT_STEP * estimate(extent(axis))
            length = model.lanes if row < 4 else _ROWS if light and row <= 64 else 1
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


def _step_tilings(steps: While, model: CostModel) -> Iterator[Tiling]:
    if steps.count or steps.loads:
        return
    rows = {buffer_of(a): position_of(a) for a in accesses([steps]) if buffer_of(a).is_scratch}
    each = sum(
        estimate(product(size for size, i in zip(buffer.shape, at, strict=True) if i != steps.counter.dim)) * 4
        for buffer, at in rows.items()
        if steps.counter.dim in at
    )
    if each:
        yield Tiling(
            steps, steps, steps.counter, _ROUND_STEPS * min(max(model.step_tile_bytes // (each * _ROUND_STEPS), 1), 8)
        )


def _channel_tilings(steps: While) -> Iterator[Tiling]:
    for nest, axis, _ in state_axes(steps):
        size, row = extent(axis), nest.trips // max(estimate(extent(axis)), 1)
        length = _CHANNELS if row >= 4 else 4 * _CHANNELS
        if isinstance(size, int) and size % length == 0:
            yield Tiling(steps, nest, axis, length)


def _nest_tilings(nest: Nest, model: CostModel) -> Iterator[Tiling]:
    if not arithmetic(*nest.values) and all(buffer.is_scratch for buffer in nest.reads):
        return
    if estimate(work([nest])) < model.tile_elements and all(
        at_most(extent(axis), model.tile_elements) for axis in nest.axes
    ):
        return
    if goes_in_panels(nest, model):  # a prompt has too few tiles of rows for many threads
        return
    shared = [weights_in(reduction) for reduction in nest.reductions]
    for position, axis in enumerate(nest.axes[: max(len(nest.axes) - 1, 1)]):
        if _is_tiled(extent(axis), model) or axis in (nest.serial or ()):
            continue
        inner = estimate(work([nest])) // max(nest.trips, 1) // 8 if nest.reductions else 1
        inner = max(inner, 1) * estimate(product(map(extent, nest.axes[position + 1 :])))
        length = 1 << max(model.tile_elements // max(inner, 1), 1).bit_length() - 1
        if any(loads and all(axis not in load.symbols for load in loads) for loads in shared):
            length = max(length, 2 * _ROUND_STEPS)
        elif any(shared):
            continue
        elif axis is nest.axes[-1]:
            length = max(length, 64)
        if not isinstance(extent(axis), int) or at_most(2 * length, extent(axis)):
            yield Tiling(nest, nest, axis, length)
