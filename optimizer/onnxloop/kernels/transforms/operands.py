"""Copies an input that a growing loop multiplies by, so that the schedule may choose its layout.

                                                      keys[j, k] = x[j, k]
    for t: s[i <= t, j] = sum(k: q[i, k] * x[j, k])   ->   for t: s[i <= t, j] = sum(k: q[i, k] * keys[j, k])

As it lies, each sum would run across a vector's lanes, which loads an operand for every product. The copy is made
once, and every row of every step gains from it.
"""

from collections.abc import Iterator

from onnxloop.graph import scalar
from onnxloop.graph.scalar import Expr
from onnxloop.graph.symbolic import Symbol, symbols
from onnxloop.kernels.ir import (
    Block,
    Buffer,
    Nest,
    Role,
    Statement,
    While,
    buffer_of,
    extent,
    position_of,
    span,
    walk,
)


def copy_operands(block: Block) -> Block:
    return tuple(part for s in block for part in (_with_copies(s) if isinstance(s, While) else [s]))


def _with_copies(steps: While) -> Iterator[Statement]:
    nests = (statement for statement in walk(steps.body) if isinstance(statement, Nest))
    loads = dict.fromkeys(load for nest in nests for load in _read_across_lanes(nest, steps.counter))
    copies = {source: Buffer("operand", source.dtype, source.shape) for source in map(buffer_of, loads)}
    for source, copy in copies.items():
        axes, at = span(source.shape)
        yield Nest(axes, (copy(at),), (source(at),))
    moves = {load: copies[buffer_of(load)](position_of(load)) for load in loads}
    yield steps.with_exprs(scalar.rewriter(lambda expr: moves.get(expr, expr))) if moves else steps


def _read_across_lanes(nest: Nest, step: Symbol) -> Iterator[Expr]:
    """Inputs whose last axis is summed over, and which are shared by rows whose number grows."""
    rows = {axis for axis in nest.axes if step in symbols(extent(axis))}
    for reduction in nest.reductions if rows else ():
        for load in (expr for expr in scalar.walk(reduction) if expr.op == "load"):
            summed = position_of(load)[-1:] == (reduction.data[1].dim,) and nest.axes[-1] in load.symbols
            if summed and buffer_of(load).role is Role.INPUT and rows.isdisjoint(load.symbols):
                yield load
