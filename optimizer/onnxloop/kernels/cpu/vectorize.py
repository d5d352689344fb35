"""Lowers each nest to what its plan says: loops, vector operations, and a tile of accumulators in registers.

nest(i < 64):                      for j < 8 step 2:
  y[i] = sum(k: x[k] * w[k, i])      register total: f32x8[2]
                              ->     unroll(c < 2): total[c] = splat(0)
                                     for k: unroll(c < 2): total[c] = fma(splat(x[k]), w[k, 8*(j + c):], total[c])
                                     unroll(c < 2): y[8*(j + c):] = total[c]
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from onnxloop.graph import scalar
from onnxloop.graph.scalar import INT32, Expr, index
from onnxloop.graph.symbolic import Dim, Symbol, at_most, estimate, floordiv, minimum, modulo, product
from onnxloop.kernels.blocks import with_nests
from onnxloop.kernels.cost import TRANSCENDENTAL, cost_of, counters_of, work
from onnxloop.kernels.cpu.accumulators import Accumulator, run_length
from onnxloop.kernels.cpu.builder import Builder, Copies, current, operation
from onnxloop.kernels.cpu.ir import For, Function, RegisterTile, Vectorized
from onnxloop.kernels.ir import Block, Nest, extent, walk
from onnxloop.kernels.reductions import finds_position, flattened, phases

_SHORT = 8  # loops up to this length are left to the C compiler to unroll
_INLINED_WORK, _TINY_WORK = 3000, 100
_MOST_INLINED = 48  # nests


def vectorize(block: Block, lanes: int) -> Block:
    """Compilers take a time that grows faster than the length of a function, so a long kernel inlines less."""
    short = sum(isinstance(statement, Nest) for statement in walk(block)) <= _MOST_INLINED

    def function(nest: Nest) -> Function:
        amount = estimate(work([nest]))
        inline = amount <= _TINY_WORK or (short and (not nest.reductions or amount <= _INLINED_WORK))
        scalars = nest.symbols.union(filter(None, [nest.plan_as(Vectorized).serpentine]))
        return Function(tuple(nest.writes), tuple(nest.reads), scalars, inline, _Nest(nest, lanes).lowered())

    return with_nests(block, function)


class _Nest(Builder):
    def __init__(self, nest: Nest, lanes: int):
        super().__init__(lanes)
        self.plan, self.vectors = nest.plan_as(Vectorized), Symbol("vector")
        self.nest = nest.substituted({self.plan.axis: self._in_lanes(self.vectors)}) if self.plan.axis else nest

    def _in_lanes(self, vectors: Symbol) -> Dim:
        return vectors.dim * self.lanes + self.lane.dim

    def lowered(self) -> Block:
        with ExitStack() as stack:
            for axis in self.nest.axes:
                if axis not in (self.plan.axis, self.plan.row):
                    short = isinstance(axis.limit, int) and axis.limit <= _SHORT
                    stack.enter_context(self._loop(axis, 0, "lt", axis.dim, extent(axis), rolled=not short))
            self._rows()
        return tuple(self.statements)

    def _loop(
        self, counter: Symbol, start: Dim | None, op: str, left: Dim, right: Dim, step: int = 1, rolled: bool = True
    ) -> AbstractContextManager[None]:
        return self.inside(
            partial(For, counter, start, operation(op, index(left), index(right)), step=step, rolled=rolled)
        )

    def _rows(self) -> None:
        if not (row := self.plan.row):
            self._columns(self.plan.tiles[0], ())
            return
        start = Symbol("row")
        for number, tile in enumerate(self.plan.tiles):
            with self._loop(start, None if number else 0, "le", start.dim + tile.rows, extent(row), tile.rows):
                self._columns(tile, (Copies(row, start.dim, Symbol("r", limit=tile.rows)),))

    def _columns(self, tile: RegisterTile, rows: tuple[Copies, ...]) -> None:
        if not self.plan.axis:
            self._register_tile(rows, tile.splits)
            return
        for columns in self._strips(self.vectors, extent(self.plan.axis), self.lanes, tile.width):
            self._register_tile((*rows, columns), tile.splits)

    def _strips(self, position: Symbol, size: Dim, lanes: int, width: int) -> Iterator[Copies]:
        """Loops that cover `size` elements, `width` vectors at a time and then the remainder."""
        columns = position is self.vectors
        start, name = Symbol("j" if columns else "k"), "c" if columns else "s"
        full = Copies(position, start.dim, Symbol(name, limit=width))
        if isinstance(size, int):
            rounds, left = divmod(size, lanes * width)
            if rounds:
                rolled = rounds > _SHORT or (rounds > 1 and columns and bool(self.nest.reductions))
                with self._loop(start, 0, "lt", start.dim, rounds * width, width, rolled):
                    turn = modulo(self.plan.serpentine.dim, 2) if columns and self.plan.serpentine else 0
                    yield full._replace(start=start.dim + turn * ((rounds - 1) * width - 2 * start.dim))
            if left:
                copy = Symbol(name, limit=-(-left // lanes))
                last = operation("eq", index(copy.dim, INT32), index(extent(copy) - 1, INT32))
                active = operation("select", last, index(left % lanes, INT32), index(lanes, INT32))
                yield Copies(position, rounds * width, copy, active if left % lanes else None)
        elif lanes > 1 and at_most(size, lanes):
            with self.unless_empty(size):
                yield Copies(position, 0, Symbol(name, limit=1), index(size, INT32))
        else:
            with self._loop(start, 0, "le", (start.dim + width) * lanes, size, width):
                yield full
            if lanes * width > 1:
                active = Expr("cast", INT32, (operation("min", index(lanes), index(size - start.dim * lanes)),))
                with self._loop(start, None, "lt", start.dim * lanes, size):
                    yield Copies(position, start.dim, Symbol(name, limit=1), active if lanes > 1 else None)

    def _register_tile(self, copies: tuple[Copies, ...], splits: int) -> None:
        for group in phases(self.nest):
            for across in (False, True):
                if members := [r for r in group if (flattened(r)[0][-1] in self.plan.across) == across]:
                    self._reduce_together(members, copies, splits)
        if self.plan.axis:
            self._interleave(copies)
        with self.each(copies):
            self.stores(self.nest, vectors=bool(self.plan.axis))

    def _interleave(self, copies: tuple[Copies, ...]) -> None:
        """Each costly function for all copies in turn, so that the processor always has independent work in view."""
        counters = counters_of(self.nest)
        for expr in sorted(scalar.walk(*self.nest.values), key=lambda expr: expr.depth):
            if cost_of(expr) >= TRANSCENDENTAL and self.lane in expr.symbols and counters.isdisjoint(expr.symbols):
                result = self.register("result", self.vector_type(expr.dtype), copies)(current(copies))
                with self.each(copies):
                    self.store(result, self.value(expr))
                self.values[expr] = result

    def reduce(self, reduction: Expr) -> None:
        self._reduce_together([reduction], (), 1)

    def _reduce_together(self, group: list[Expr], copies: tuple[Copies, ...], splits: int) -> None:
        *around, innermost = flattened(group[0])[0]
        size, across = extent(innermost), innermost in self.plan.across
        lanes, counter = self.lanes if across else 1, Symbol("k")
        if isinstance(size, int):
            splits = max(min(splits, size // (2 * lanes)), 1)
        splits = 1 if any(map(finds_position, group)) else splits
        outer = [Symbol("k", limit=extent(symbol)) for symbol in around]
        position = self._in_lanes(counter) if across else counter.dim
        at = (*(symbol.dim for symbol in outer), position)
        run = run_length(group, size, lanes * splits)
        totals = [Accumulator(self, each, self._own(each, copies), splits, across, bool(run)) for each in group]
        alike = {total.copies: [other for other in totals if other.copies == total.copies] for total in totals}
        with ExitStack() as stack:
            for symbol in outer:
                rolled = estimate(size * extent(symbol)) > _SHORT * lanes + 1
                stack.enter_context(self._loop(symbol, 0, "lt", symbol.dim, extent(symbol), rolled=rolled))
            start, length = stack.enter_context(self._runs(totals, size, run)) if run else (0, size)
            for strip in self._strips(counter, length, lanes, splits):
                for members in alike.values():
                    for total in self._in_order(strip._replace(start=floordiv(start, lanes) + strip.start), members):
                        total.add(at, strip)
        for total in totals:
            total.conclude()

    def _own(self, reduction: Expr, copies: tuple[Copies, ...]) -> tuple[Copies, ...]:
        """Those along which it differs."""
        by_lanes = self.lane in reduction.symbols
        return tuple(c for c in copies if c.position in reduction.symbols or (by_lanes and c.position is self.vectors))

    @contextmanager
    def _runs(self, totals: list[Accumulator], size: Dim, run: int) -> Iterator[tuple[Dim, Dim]]:
        """A loop over the runs of a sum. It gives a run's first term and its length."""
        start = (number := Symbol("run")).dim * run
        with self._loop(number, 0, "lt", start, size):
            yield start, run if modulo(size, run) == 0 else minimum(run, size - start)
            for total in totals:
                total.end_run()

    def _in_order(self, strip: Copies, members: list[Accumulator]) -> Iterator[Accumulator]:
        """Each in each copy. The operands of the inner loop stay in registers, so that is the shorter one."""
        own = members[0].copies
        rows = [copies for copies in own if copies.position is self.plan.row]
        columns = product(extent(copies.copy) for copies in own if copies not in rows) * len(members)
        inner = rows if rows and at_most(extent(rows[0].copy) + 1, columns) and len(own) > 1 else []
        with self.each((strip, *(copies for copies in own if copies not in inner))):
            for member in members:
                with self.each(inner):
                    yield member
