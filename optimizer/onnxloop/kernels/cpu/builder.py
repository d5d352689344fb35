"""Lowers scalar expressions to operations on scalars and vectors, and emits the statements that hold them."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxloop.graph import scalar
from onnxloop.graph.scalar import BOOL, INT32, Expr, index
from onnxloop.graph.symbolic import Dim, Symbol, at_most, exact_quotient, stride_of, substitute
from onnxloop.kernels.cpu.ir import (
    InsertLane,
    Unroll,
    has_vector_form,
    is_contiguous,
    shuffled_stride,
)
from onnxloop.kernels.ir import (
    Block,
    Branch,
    Buffer,
    Declare,
    Let,
    Nest,
    Role,
    Statement,
    Store,
    address_of,
    buffer_of,
    extent,
    position_of,
)


class Copies(NamedTuple):
    """`position` takes the values from `start` on side by side, one for each value of `copy`."""

    position: Symbol
    start: Dim
    copy: Symbol
    active: Expr | None = None  # how many lanes count, unless all do


def current(copies: Sequence[Copies]) -> tuple[Dim, ...]:
    return tuple(part.copy.dim for part in copies)


def operation(op: str, *args: Expr) -> Expr:
    """Unlike `scalar.apply`, it takes vectors and folds nothing."""
    dtype = args[-1].dtype
    return Expr(op, np.dtype((BOOL, dtype.shape)) if op in scalar.PREDICATES else dtype, args)


class Builder:
    """Emits statements. Each expression is lowered once in a block: to a vector if it depends on `lane`."""

    def __init__(self, lanes: int):
        self.lanes, self.lane = lanes, Symbol("lane", limit=lanes)
        self.active: Expr | None = None  # how many lanes count here, unless all do
        self.statements: list[Statement] = []
        self.values: ChainMap[Expr, Expr] = ChainMap()

    @contextmanager
    def inside(self, around: Callable[[Block], Statement]) -> Iterator[None]:
        outer = self.statements, self.values, self.active
        self.statements, self.values = [], self.values.new_child()
        yield
        statement = around(tuple(self.statements))
        self.statements, self.values, self.active = outer
        self.statements.append(statement)

    def unless_empty(self, size: Dim) -> AbstractContextManager[None]:
        if at_most(1, size):
            return nullcontext()
        return self.inside(lambda body: Branch(operation("lt", index(0), index(size)), body, ()))

    @contextmanager
    def each(self, copies: Sequence[Copies]) -> Iterator[None]:
        with ExitStack() as stack:
            for position, start, copy, active in copies:
                stack.enter_context(self.inside(partial(Unroll, copy, position=position, start=start)))
                self.active = self.let(active) if active else self.active
            yield

    def let(self, value: Expr) -> Expr:
        self.statements.append(Let(value))
        return value

    def store(self, target: Expr, value: Expr, active: Expr | None = None) -> None:
        self.statements.append(Store(target, value, active))

    def register(self, hint: str, dtype: np.dtype, copies: Sequence[Copies], *more: int) -> Buffer:
        buffer = Buffer(hint, dtype, (*(extent(part.copy) for part in copies), *more), Role.REGISTER)
        self.statements.append(Declare(buffer))
        return buffer

    def vector_type(self, dtype: np.dtype) -> np.dtype:
        return np.dtype((dtype, (self.lanes,)))

    def splat(self, value: Expr) -> Expr:
        return Expr("splat", self.vector_type(value.dtype), (value,))

    def reduce(self, reduction: Expr) -> None:
        raise NotImplementedError

    def value(self, expr: Expr) -> Expr:
        if expr.op == "const" or (expr.op == "index" and isinstance(expr.data, int)):
            return expr
        if found := self.values.get(expr):
            return found
        if expr.op == "reduce":
            self.reduce(expr)
        elif self.lane not in expr.symbols:
            self.values[expr] = self.let(scalar.with_operands(expr, self.value))
        else:
            vector = self._vector_operation(expr)
            self.values[expr] = self.let(vector) if vector else self._lane_by_lane(expr)
        return self.values[expr]

    def vector(self, expr: Expr) -> Expr:
        return self.value(expr) if self.lane in expr.symbols else self.splat(self.value(expr))

    def _vector_operation(self, expr: Expr) -> Expr | None:
        dtype = self.vector_type(expr.dtype)
        if expr.op == "index" and stride_of(expr.data, self.lane) == 1 and expr.dtype.kind == "i":
            first = scalar.with_operands(index(substitute(expr.data, {self.lane: 0}), expr.dtype), self.value)
            return operation("add", self.splat(first), Expr("cast", dtype, (Expr("iota", self.vector_type(INT32)),)))
        if expr.op == "load" and not self.active and (step := shuffled_stride(expr, self.lane)):
            return Expr("strided_load", dtype, (self._span(expr)[0], index(step, INT32)))
        if not has_vector_form(expr) or (expr.op == "load" and not is_contiguous(expr, self.lane)):
            return None
        if expr.op != "load":
            return Expr(expr.op, dtype, tuple(map(self.vector, expr.args)))
        whole = Expr("vector_load", dtype, tuple(filter(None, self._span(expr))))
        if (stride := stride_of(address_of(expr), self.lane)) == 1 or stride is None:
            return whole
        first = self.vector(scalar.substitute(expr, {self.lane: 0}))
        return operation("select", self.value(index(stride).equals(0)), first, whole)

    def _span(self, access: Expr) -> tuple[Expr, Expr | None]:
        """Where a contiguous access starts, and how many elements it may touch, unless a whole vector."""
        aligned = exact_quotient(position_of(access)[-1] - self.lane.dim, self.lanes) is not None
        first = scalar.with_operands(scalar.substitute(access, {self.lane: 0}), self.value)
        return first, None if aligned and buffer_of(access).padded else self.active

    def _in_lane(self, expr: Expr) -> Expr:
        value = self.value(expr)
        return Expr("extract", expr.dtype, (value, index(self.lane.dim))) if self.lane in expr.symbols else value

    def _lane_by_lane(self, expr: Expr) -> Expr:
        result = self.register("lanes", self.vector_type(expr.dtype), ())
        self.store(result(()), self.splat(expr.like(0)))
        insert = InsertLane(result, self.lane, scalar.with_operands(expr, self._in_lane))
        self.statements.append(Unroll(self.lane, (insert,), active=None if expr.op == "index" else self.active))
        return result(())

    def stores(self, nest: Nest, vectors: bool) -> None:
        """Values and positions are all read before anything is stored."""
        values = [*map(self.vector if vectors else self.value, nest.values)]
        places = [scalar.with_operands(target, self._in_lane) for target in nest.targets]
        for target, place, expr, value in zip(nest.targets, places, nest.values, values, strict=True):
            if not vectors:
                self.store(place, value)
            elif stride_of(address_of(target), self.lane) == 1:
                first, active = self._span(target)
                self.store(first, value, active)
            else:
                self.statements.append(Unroll(self.lane, (Store(place, self._in_lane(expr)),), active=self.active))
