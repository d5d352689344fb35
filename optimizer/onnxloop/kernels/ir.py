"""The kernel IR: buffers, and statements over scalar expressions. Statements are immutable."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Self

import numpy as np

from onnxloop.graph import scalar
from onnxloop.graph.scalar import TRUE, Expr
from onnxloop.graph.symbolic import TYPICAL_SIZE, Dim, Shape, Symbol, estimate, product, symbols

CAPACITY = Symbol("capacity")  # the steps of a loop with an early exit that there is room for
NEEDS_CAPACITY = "+"  # see kernel.h


class Role(Enum):
    INPUT = auto()
    WEIGHT = auto()  # an input that is a constant of the model
    PACKED = auto()  # weights in the order in which they are read, prepared once
    OUTPUT = auto()
    STATE = auto()  # carried from step to step
    TEMPORARY = auto()


@dataclass(frozen=True, eq=False)
class Buffer:
    """Dense, in row-major order. `hint` never holds a name from the model."""

    hint: str
    dtype: np.dtype
    shape: Shape
    role: Role = Role.TEMPORARY
    roomy: bool = False  # its rows are padded to whole vectors, and nobody minds what the padding holds

    def __call__(self, position: Shape) -> Expr:
        return scalar.load(self, position)

    @property
    def is_scratch(self) -> bool:
        return self.role in (Role.STATE, Role.TEMPORARY)

    @property
    def bytes(self) -> Dim:
        return product(self.shape) * self.dtype.itemsize


def buffer_of(access: Expr) -> Buffer:
    return access.data[0]


def position_of(access: Expr) -> Shape:
    return access.data[1]


def address_of(access: Expr) -> Dim:
    address: Dim = 0
    for i, size in zip(position_of(access), buffer_of(access).shape, strict=True):
        address = address * size + i
    return address


def extent(axis: Symbol) -> Dim:
    assert axis.limit is not None
    return axis.limit


def span(shape: Shape) -> tuple[tuple[Symbol, ...], Shape]:
    """Axes that cover `shape`, and the position that they stand for. A size of 1 needs none."""
    axes = [None if size == 1 else Symbol("i", limit=size) for size in shape]
    return tuple(filter(None, axes)), tuple(axis.dim if axis else 0 for axis in axes)


Block = tuple["Statement", ...]


@dataclass(frozen=True, eq=False)
class Statement:
    """Subclasses name the fields that hold their expressions and their blocks."""

    _exprs = ()  # type: tuple[str, ...]
    _blocks = ()  # type: tuple[str, ...]

    @property
    def blocks(self) -> list[Block]:
        return [getattr(self, name) for name in self._blocks]

    @property
    def exprs(self) -> tuple[Expr, ...]:
        """What the statement evaluates itself."""
        return tuple(getattr(self, name) for name in self._exprs)

    @property
    def stores(self) -> tuple[Expr, ...]:
        return ()

    @property
    def counters(self) -> tuple[Symbol, ...]:
        """The symbols that it runs over."""
        return ()

    @property
    def trips(self) -> int:
        """A plausible number of iterations."""
        return estimate(product(map(extent, self.counters)))

    @cached_property
    def loads(self) -> list[Expr]:
        return [expr for expr in scalar.walk(*self.exprs) if expr.op == "load"]

    @cached_property
    def reads(self) -> dict[Buffer, None]:
        """At every depth, in order."""
        return {buffer_of(access): None for inner in walk([self]) for access in inner.loads}

    @cached_property
    def writes(self) -> dict[Buffer, None]:
        return {buffer_of(access): None for inner in walk([self]) for access in inner.stores}

    @cached_property
    def buffers(self) -> dict[Buffer, None]:
        return self.writes | self.reads

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """Those that it needs from outside."""
        used = symbols(*self._sizes(), *(size for buffer in self.buffers for size in buffer.shape))
        parts: list[Any] = [*self.exprs, *self.stores, *(inner for block in self.blocks for inner in block)]
        bound = [inner.count for block in self.blocks for inner in block if isinstance(inner, Steps)]
        return used.union(*(part.symbols for part in parts)).difference(self._bound(), bound)

    def _sizes(self) -> Shape:
        return tuple(map(extent, self.counters))

    def _bound(self) -> tuple[Symbol, ...]:
        return self.counters

    @cached_property
    def checks(self) -> bool:
        return any(isinstance(inner, Check) for inner in walk([self]))

    @cached_property
    def looks_up(self) -> bool:
        """Whether data decides some position, so that it must stay behind the checks of that data."""
        return any(scalar.lookups(access) for inner in walk([self]) for access in (*inner.loads, *inner.stores))

    def with_blocks(self, change: Callable[[Block], Iterable[Statement]]) -> Self:
        blocks: Any = {name: tuple(change(getattr(self, name))) for name in self._blocks}
        return replace(self, **blocks) if blocks else self

    def with_own(self, change: Callable[[Expr], Expr]) -> Self:
        exprs: Any = {name: change(getattr(self, name)) for name in self._exprs}
        return replace(self, **exprs)

    def with_exprs(self, change: Callable[[Expr], Expr]) -> Self:
        """At every depth, targets included."""
        return self.with_own(change).with_blocks(lambda block: (inner.with_exprs(change) for inner in block))

    def substituted(self, values: Mapping[Symbol, Dim]) -> Self:
        return self.with_exprs(lambda expr: scalar.substitute(expr, values))


@dataclass(frozen=True, eq=False)
class Nest(Statement):
    """At each position of `axes`, evaluates all `values` and then stores them at `targets`.

    Positions are independent of each other, except along `serial` axes, where a scatter may hit one element twice.
    """

    axes: tuple[Symbol, ...]
    targets: tuple[Expr, ...]
    values: tuple[Expr, ...]
    serial: tuple[Symbol, ...] | None = None  # None unless it updates a buffer that is already filled
    plan: Any = None  # the device's schedule

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (*self.values, *(lookup.expr for target in self.targets for lookup in scalar.lookups(target)))

    @property
    def stores(self) -> tuple[Expr, ...]:
        return self.targets

    @property
    def counters(self) -> tuple[Symbol, ...]:
        return self.axes

    @cached_property
    def reductions(self) -> list[Expr]:
        return [expr for expr in scalar.walk(*self.values) if expr.op == "reduce"]

    def with_own(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(self, targets=tuple(map(change, self.targets)), values=tuple(map(change, self.values)))


@dataclass(frozen=True, eq=False)
class Check(Statement):
    """Ends the kernel with `message` unless `holds` is true at every position."""

    axes: tuple[Symbol, ...]
    holds: Expr
    message: str
    _exprs = ("holds",)

    @property
    def counters(self) -> tuple[Symbol, ...]:
        return self.axes


@dataclass(frozen=True, eq=False)
class Steps(Statement):
    """Runs `body` in order while `counter < stop` and `going` holds. Afterwards, `count` is how often it ran."""

    counter: Symbol
    stop: Expr
    body: Block
    going: Expr = TRUE
    count: Symbol | None = None
    _exprs = ("stop", "going")
    _blocks = ("body",)

    @property
    def counters(self) -> tuple[Symbol, ...]:
        return (self.counter,)

    @property
    def trips(self) -> int:
        return estimate(self.stop.data) if self.going is TRUE and self.stop.op == "index" else TYPICAL_SIZE

    def _sizes(self) -> Shape:
        return ()


@dataclass(frozen=True, eq=False)
class Branch(Statement):
    condition: Expr
    then: Block
    otherwise: Block
    _exprs = ("condition",)
    _blocks = ("then", "otherwise")


@dataclass(frozen=True, eq=False)
class Tile(Statement):
    """Runs `body` for each piece of an axis of length `total`: piece `index` starts at `index * length`.

    `rest`, where the pieces are not all equal, is the length of this one. Parallel pieces are independent, and each
    has its own copy of the buffers that nothing outside uses.
    """

    index: Symbol
    total: Dim
    length: int
    rest: Symbol | None
    body: Block
    parallel: bool
    plan: Any = None
    turns: Symbol | None = None  # where this is odd, the pieces are better taken backwards
    _blocks = ("body",)

    @property
    def counters(self) -> tuple[Symbol, ...]:
        return (self.index,)

    def _sizes(self) -> Shape:
        return (self.total, self.turns.dim if self.turns else 0)

    def _bound(self) -> tuple[Symbol, ...]:
        return (self.index, self.rest) if self.rest else (self.index,)


@dataclass(frozen=True)
class Program:
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    sizes: dict[Symbol, tuple[int, int | None]]  # the input and its axis; None stands for its only element
    body: Block
    setup: Block = field(default=())  # fills the packed weights


def walk(block: Iterable[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from walk(inner)


def with_trips(block: Iterable[Statement], outer: int = 1) -> Iterator[tuple[Statement, int]]:
    """Each statement at every depth, with a plausible number of times that it starts."""
    for statement in block:
        yield statement, outer
        for inner in statement.blocks:
            yield from with_trips(inner, outer * max(statement.trips, 1))


def accesses(block: Iterable[Statement]) -> list[Expr]:
    return [access for statement in walk(block) for access in (*statement.stores, *statement.loads)]


def buffers_in(block: Iterable[Statement]) -> dict[Buffer, None]:
    return {buffer: None for statement in block for buffer in statement.buffers}


def depends(later: Statement, earlier: Statement) -> bool:
    """Whether the two must stay in this order."""
    return (
        not earlier.writes.keys().isdisjoint(later.buffers)
        or not later.writes.keys().isdisjoint(earlier.reads)
        or (earlier.checks and (later.looks_up or not earlier.buffers))
        or (isinstance(earlier, Steps) and earlier.count in later.symbols)
    )


def redirect(block: Iterable[Statement], moves: Mapping[Buffer, Callable[[Shape], Expr]]) -> Block:
    """`block` with each access to a buffer in `moves` replaced by what the function makes of its position."""

    def move(expr: Expr) -> Expr:
        return moves[buffer_of(expr)](position_of(expr)) if expr.op == "load" and buffer_of(expr) in moves else expr

    change = scalar.rewriter(move)

    def visit(statements: Iterable[Statement]) -> Block:
        return tuple(
            s if moves.keys().isdisjoint(s.buffers) else s.with_own(change).with_blocks(visit) for s in statements
        )

    return visit(block)
