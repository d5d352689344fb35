"""Arranges products with large weights, so that the weights are read from memory once, and in order."""

from collections.abc import Iterator
from dataclasses import replace

from onnxloop.graph.symbolic import Symbol, floordiv, modulo
from onnxloop.kernels.cost import CostModel, weight_bytes, weights_in
from onnxloop.kernels.ir import Block, Nest, Statement, While, address_of, buffer_of, extent, is_affine
from onnxloop.kernels.transforms.tiling import alone


def join_rows(block: Block) -> Block:
    """One axis for all the rows of a product, since any of them may be the short one at run time."""
    return tuple(_joined(s) if isinstance(s, Nest) and _has_narrow_weights(s) else s for s in block)


def _joined(nest: Nest) -> Nest:
    if len(nest.axes) < 3 or nest.serial is not None or any(buffer.is_scratch for buffer in nest.buffers):
        return nest
    outer, inner, *others = nest.axes
    row = Symbol("i", limit=extent(outer) * extent(inner))
    joined = nest.substituted({outer: floordiv(row.dim, extent(inner)), inner: modulo(row.dim, extent(inner))})
    regular = is_affine([address_of(access) for access in (*joined.loads, *joined.targets)], [row])
    return _joined(replace(joined, axes=(row, *others))) if regular else nest


def _has_narrow_weights(nest: Nest) -> bool:
    return any(buffer_of(load).narrow is not None for reduction in nest.reductions for load in weights_in(reduction))


def goes_in_panels(nest: Nest, model: CostModel) -> bool:
    wide = bool(nest.axes) and isinstance(size := extent(nest.axes[-1]), int) and size >= 2 * model.panel
    return wide and nest.serial is None and _has_narrow_weights(nest)


def tile_weights(block: Block, model: CostModel, step: Symbol | None = None) -> Block:
    """A product whose weights overflow the cache goes by columns, so that all rows use a tile while it is there.

    Threads share the tiles. In a loop, they go in serpentine order, so each step finds the last ones still in cache.
    """

    def tiled(statement: Statement) -> Iterator[Statement]:
        if not isinstance(statement, Nest):
            inner = statement.counter if isinstance(statement, While) else step
            yield statement.with_bodies(lambda body: tile_weights(body, model, inner))
        elif not statement.axes or not isinstance(size := extent(statement.axes[-1]), int):
            yield statement
        elif goes_in_panels(statement, model):
            yield from _in_panels(statement, size, model.panel)
        elif length := _tile_length(weight_bytes(statement), size, model):
            yield replace(alone(statement, statement.axes[-1], length), serpentine=step)
        else:
            yield statement

    return tuple(part for statement in block for part in tiled(statement))


def _tile_length(weights: int, size: int, model: CostModel) -> int | None:
    lengths = [length for length in range(model.panel, size // 2 + 1, model.lanes) if size % length == 0]
    if model.stays_in_cache(weights) or not lengths:
        return None
    return max((length for length in lengths if weights * length <= model.weight_tile_bytes * size), default=lengths[0])


def _in_panels(nest: Nest, size: int, panel: int) -> Iterator[Statement]:
    """Each tile is as wide as a register tile, so that its packed weights are one stream."""

    def columns(start: int, count: int) -> Nest:
        axis = Symbol("i", limit=count)
        return replace(nest.substituted({nest.axes[-1]: axis.dim + start}), axes=(*nest.axes[:-1], axis))

    whole = columns(0, size - size % panel) if size % panel else nest
    yield alone(whole, whole.axes[-1], panel)
    if size % panel:
        yield columns(size - size % panel, size % panel)
