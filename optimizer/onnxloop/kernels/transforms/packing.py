"""Copies weights once into the order in which a nest reads them."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxloop.graph import scalar
from onnxloop.graph.scalar import Expr
from onnxloop.graph.symbolic import Dim, Shape, Symbol, ceildiv, estimate, floordiv, minimum, modulo, product, within
from onnxloop.kernels.ir import Buffer, Check, Nest, Role, buffer_of, extent, position_of, span

# The order of a packed weight: each entry is a symbol, or a symbol's quotient or remainder by some number.
Digit = tuple[Symbol, int, int]  # (symbol // divisor) % size
_CHANGED = "a weight has been changed to numbers that need more than 16 bits; compile the model again"


def is_packable(load: Expr) -> bool:
    """Whether a copy with one axis for each symbol can stand in for it, and is no larger."""
    if buffer_of(load).role is not Role.WEIGHT or scalar.lookups(load):
        return False
    shape = buffer_of(load).shape
    if not all(isinstance(symbol.limit, int) and not symbol.origin for symbol in load.symbols):
        return False
    unguarded = all(map(within, position_of(load), shape))  # the copy is made whichever branches run
    return unguarded and estimate(product(map(extent, load.symbols))) <= estimate(product(shape))


def whole(symbol: Symbol) -> Digit:
    return symbol, 1, estimate(extent(symbol))


def split(symbol: Symbol, size: int) -> tuple[Digit, Digit]:
    """The high and the low digit. The last tile is padded with copies of the last element."""
    return (symbol, size, estimate(ceildiv(extent(symbol), size))), (symbol, 1, size)


def _digit(symbol: Symbol, divisor: int, size: int) -> Dim:
    quotient = floordiv(symbol.dim, divisor)
    return quotient if divisor * size >= estimate(extent(symbol)) else modulo(quotient, size)


class Packer:
    def __init__(self, narrow: bool = False) -> None:
        self.narrow = narrow  # whether a copy takes the narrowest type that holds its weights
        self.setup: list[Nest] = []
        self.checks: list[Check] = []  # to follow the setup
        self._known: dict[tuple[Shape, tuple[Expr, ...]], Buffer] = {}
        self._axes: dict[Shape, tuple[tuple[Symbol, ...], Shape]] = {}

    def packed(self, nest: Nest, order: Callable[[Expr], Sequence[Digit] | None]) -> Nest:
        """Loads with equal digits share a buffer, alternating before the last digit, so that they form one stream."""
        groups: dict[tuple[object, ...], list[tuple[Expr, Sequence[Digit]]]] = {}
        for load in nest.loads:
            if is_packable(load) and (digits := order(load)):
                groups.setdefault((self._type(load), *(digit[1:] for digit in digits)), []).append((load, digits))
        moves = {}
        for group in groups.values():
            buffer = self._buffer(group)
            for member, (load, digits) in enumerate(group):
                *outer, last = (_digit(*digit) for digit in digits)
                moves[load] = buffer((*outer, member, last))
        return nest.with_own(scalar.rewriter(lambda expr: moves.get(expr, expr))) if moves else nest

    def _type(self, load: Expr) -> np.dtype:
        narrow = buffer_of(load).narrow
        return narrow if self.narrow and narrow is not None else load.dtype

    def _buffer(self, group: list[tuple[Expr, Sequence[Digit]]]) -> Buffer:
        sizes = tuple(size for *_, size in group[0][1])
        axes, at = self._axes.setdefault(sizes, span(sizes))
        sources = []
        for load, digits in group:
            values: dict[Symbol, Dim] = {}
            for (symbol, divisor, _), i in zip(digits, at, strict=True):
                values[symbol] = values.get(symbol, 0) + i * divisor
            sources.append(scalar.substitute(load, {s: minimum(i, extent(s) - 1) for s, i in values.items()}))
        if (key := (sizes, tuple(sources))) not in self._known:
            shape = (*sizes[:-1], len(group), sizes[-1])
            buffer = self._known[key] = Buffer("packed", self._type(group[0][0]), shape, Role.PACKED, padded=True)
            targets = tuple(buffer((*at[:-1], member, at[-1])) for member in range(len(group)))
            self.setup.append(Nest(axes, targets, tuple(sources)))
            self.checks += [
                Check(axes, target.equals(source), _CHANGED)
                for target, source in zip(targets, sources, strict=True)
                if buffer.dtype.itemsize < buffer_of(source).dtype.itemsize
            ]
        return self._known[key]
