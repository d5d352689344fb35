"""One nest as a C function: loops, vectors, and a tile of accumulators that stays in registers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from onnxloop.graph import scalar
from onnxloop.graph.scalar import BOOL, FLOAT16, Expr
from onnxloop.graph.symbolic import Dim, Symbol, at_most, exact_quotient, stride_of, substitute
from onnxloop.kernels.codegen.render import (
    INFIX,
    Renderer,
    c_type,
    combined,
    first_term,
    identity,
    is_product,
    phases,
    starts_from_first,
)
from onnxloop.kernels.cost import TRANSCENDENTAL, cost_of, counters_of
from onnxloop.kernels.cpu.schedule import Registers, RegisterTiling
from onnxloop.kernels.cpu.vectors import has_vector_form, is_contiguous, operand_type
from onnxloop.kernels.ir import Nest, address_of, buffer_of, extent, position_of

_SHORT = 8  # loops up to this length are left to the C compiler to unroll


def vector_type(dtype: np.dtype) -> str:
    return "vbool" if dtype == BOOL else f"v{c_type(dtype)}"


class Copies(NamedTuple):
    """`symbol` takes `many` values from `start` on, side by side. `variable` numbers them."""

    symbol: Symbol
    start: str
    many: int
    variable: str
    active: str = ""  # how many lanes count, unless all do


class Accumulator(NamedTuple):
    reduction: Expr
    term: Expr
    total: str
    where: str  # the position of the best element, if that is what is sought
    copies: tuple[Copies, ...]
    vector: bool
    index_type: str


class NestRenderer(Renderer):
    def __init__(self, nest: Nest, lanes: int):
        super().__init__()
        self.plan = nest.plan_as(RegisterTiling)
        self.lanes, self.lane, self.active = lanes, Symbol("lane", limit=lanes), ""
        self.known[self.lane] = "lane"
        self.vectors = Symbol("vector")
        self.declared = self.parameters(nest, nest.buffers)
        axis = self.plan.axis
        self.body = nest.substituted({axis: self._in_lanes(self.vectors)}) if axis else nest
        with self.loops([other for other in nest.axes if other not in (axis, self.plan.row)]):
            self._rows()

    def _in_lanes(self, vectors: Symbol) -> Dim:
        return vectors.dim * self.lanes + self.lane.dim

    def pragma(self, axis: Symbol) -> str:
        return "" if isinstance(axis.limit, int) and axis.limit <= _SHORT else "ROLLED "

    def _rows(self) -> None:
        if not (row := self.plan.row):
            self._columns(self.plan.passes[0], ())
            return
        start, size = self.fresh("row"), self.dim(extent(row))
        self.line(f"i64 {start} = 0;")
        for registers in self.plan.passes:
            with self.scope(f"ROLLED for (; {start} + {registers.rows} <= {size}; {start} += {registers.rows})"):
                self._columns(registers, (Copies(row, start, registers.rows, "r"),))

    def _columns(self, registers: Registers, rows: tuple[Copies, ...]) -> None:
        if not self.plan.axis:
            self._pass(rows, registers.splits)
            return
        for columns in self._strips(self.vectors, extent(self.plan.axis), self.lanes, registers.width, "c"):
            self._pass((*rows, columns), registers.splits)

    def _strips(self, symbol: Symbol, size: Dim, lanes: int, width: int, variable: str) -> Iterator[Copies]:
        """Loops that cover `size` elements, `width` vectors at a time and then what is left."""
        start = self.fresh("j" if variable == "c" else "k")
        if isinstance(size, int):
            rounds, left = divmod(size, lanes * width)
            if rounds:
                pragma = (
                    "ROLLED " if rounds > _SHORT or (rounds > 1 and self.body.reductions and variable == "c") else ""
                )
                with self.scope(f"{pragma}for (i64 {start} = 0; {start} < {rounds * width}; {start} += {width})"):
                    yield Copies(symbol, start, width, variable)
            if left:
                count = -(-left // lanes)
                active = f"{variable} == {count - 1} ? {left % lanes} : {lanes}" if left % lanes else ""
                with self.scope():
                    yield Copies(symbol, str(rounds * width), count, variable, active)
            return
        length = self.dim(size)
        if lanes > 1 and at_most(size, lanes):
            with self.scope(f"if ({length} > 0)"):
                yield Copies(symbol, "0", 1, variable, length)
            return
        self.line(f"i64 {start} = 0;")
        with self.scope(f"ROLLED for (; ({start} + {width}) * {lanes} <= {length}; {start} += {width})"):
            yield Copies(symbol, start, width, variable)
        if lanes * width > 1:
            with self.scope(f"ROLLED for (; {start} * {lanes} < {length}; {start}++)"):
                yield Copies(
                    symbol, start, 1, variable, f"min_i64({lanes}, {length} - {start} * {lanes})" * (lanes > 1)
                )

    @contextmanager
    def _each(self, copies: Sequence[Copies]) -> Iterator[None]:
        outer = self.active
        with ExitStack() as stack:
            for symbol, start, count, variable, active in copies:
                stack.enter_context(self.scope(f"UNROLL for (int {variable} = 0; {variable} < {count}; {variable}++)"))
                self.known[symbol] = self.define("i64", f"{start} + {variable}", "i")
                self.active = self.define("int", active, "active") if active else self.active
            if not copies:
                stack.enter_context(self.scope())
            yield
        self.active = outer

    def _pass(self, copies: tuple[Copies, ...], splits: int) -> None:
        for group in phases(self.body):
            for across in (False, True):
                if members := [r for r in group if (r.data[1] in self.plan.across) == across]:
                    self._reduce_together(members, copies, splits)
        if self.plan.axis:
            self._interleave(copies)
        with self._each(copies):
            if self.plan.axis:
                self._vector_stores()
            else:
                self.stores(self.body)

    def _interleave(self, copies: tuple[Copies, ...]) -> None:
        """Each costly function for all copies in turn, so that the processor always has independent work in view."""
        counters = counters_of(self.body)
        for expr in sorted(scalar.walk(*self.body.values), key=lambda expr: expr.depth):
            if cost_of(expr) >= TRANSCENDENTAL and self.lane in expr.symbols and counters.isdisjoint(expr.symbols):
                result = self._declare_copies(vector_type(expr.dtype), copies)
                with self._each(copies):
                    self.line(f"{result} = {self.vector(expr)};")
                self.known[expr] = result

    def _declare_copies(self, type_name: str, copies: tuple[Copies, ...]) -> str:
        """An array with an element for each copy; returns the current copy's."""
        name = self.fresh("result")
        self.line(f"{type_name} {name}{''.join(f'[{part.many}]' for part in copies)};")
        return name + "".join(f"[{part.variable}]" for part in copies)

    def reduce(self, reduction: Expr) -> None:
        self._reduce_together([reduction], (), 1)

    def _reduce_together(self, group: list[Expr], copies: tuple[Copies, ...], splits: int) -> None:
        size, across = extent(group[0].data[1]), group[0].data[1] in self.plan.across
        lanes, counter, variable = self.lanes if across else 1, Symbol("k"), self.fresh("s")
        if isinstance(size, int):
            splits = max(min(splits, size // (2 * lanes)), 1)
        splits = 1 if any(reduction.data[0].startswith("arg") for reduction in group) else splits
        position = self._in_lanes(counter) if across else counter.dim
        totals = [self._accumulator(reduction, position, copies, splits, across) for reduction in group]
        alike = {total.copies: [other for other in totals if other.copies == total.copies] for total in totals}
        for steps in self._strips(counter, size, lanes, splits, variable):
            for own, members in alike.items():
                with self._each((steps, *own)):
                    for total in members:
                        self._accumulate(total, f"[{variable}]", position, masked=across and bool(steps.active))
        for total in totals:
            self._conclude(total, splits, across)

    def _accumulator(
        self, reduction: Expr, position: Dim, copies: tuple[Copies, ...], splits: int, across: bool
    ) -> Accumulator:
        (kind, counter), dtype = reduction.data, reduction.args[0].dtype
        own = tuple(part for part in copies if part.symbol in reduction.symbols or self._counts_lanes(part, reduction))
        vector = across or self.lane in reduction.symbols
        sizes, slot = "".join(f"[{part.many}]" for part in own), "".join(f"[{part.variable}]" for part in own)
        total, where = self.fresh("total"), self.fresh("where") if kind.startswith("arg") else ""
        index_type = ("vi32" if at_most(extent(counter), 2**30) else "vi64") if vector else "i64"
        self.line(f"{vector_type(dtype) if vector else c_type(dtype)} {total}{sizes}[{splits}];")
        if where:
            self.line(f"{index_type} {where}{sizes}[1];")
        with self._each(own):
            start = f"splat_{vector_type(dtype)}({identity(reduction)})" if vector else identity(reduction)
            self.line(f"{total}{slot}[0] = {start};")
            if starts_from_first(reduction):
                with self.unless_empty(reduction):
                    self.line(f"{total}{slot}[0] = {(self.vector if vector else self.scalar)(first_term(reduction))};")
            for split in range(1, splits):
                self.line(f"{total}{slot}[{split}] = {total}{slot}[0];")
            if where:
                self.line(f"{where}{slot}[0] = {f'splat_{index_type}(0)' if vector else 0};")
        term = scalar.substitute(reduction.args[0], {counter: position})
        return Accumulator(reduction, term, total + slot, where and f"{where}{slot}[0]", own, vector, index_type)

    def _counts_lanes(self, part: Copies, expr: Expr) -> bool:
        return part.symbol is self.vectors and self.lane in expr.symbols

    def _accumulate(self, running: Accumulator, split: str, position: Dim, masked: bool) -> None:
        reduction, term, total = running.reduction, running.term, running.total + split
        if not running.vector:
            self.known[reduction.data[1]] = self.dim(position)
            self.accumulate(Expr("reduce", reduction.dtype, (term,), reduction.data), total, running.where)
            return
        kind, name = reduction.data[0], vector_type(term.dtype)
        if is_product(reduction) and term.op == "mul":
            result = f"fma_{name}({', '.join(map(self.vector, term.args))}, {total})"
        else:
            x = self.vector(term)
            result = combined(kind, name, x, total)
        if running.where:
            better = f"lt_{name}({total}, {x})" if kind == "argmax" else f"lt_{name}({x}, {total})"
            better += f" & first_lanes({self.active})" * masked
            here = self.vector(scalar.index(position, scalar.INT32 if running.index_type == "vi32" else scalar.INT64))
            self.line(f"{running.where} = select_{running.index_type}({better}, {here}, {running.where});")
        self.line(f"{total} = {f'select_{name}(first_lanes({self.active}), {result}, {total})' if masked else result};")

    def _conclude(self, running: Accumulator, splits: int, across: bool) -> None:
        reduction, total, where = running.reduction, running.total, running.where
        kind, dtype = reduction.data[0], running.term.dtype
        name = vector_type(dtype) if running.vector else c_type(dtype)
        result_type = vector_type(reduction.dtype) if running.vector and not across else c_type(reduction.dtype)
        result = self._declare_copies(result_type, running.copies)
        with self._each(running.copies):
            parts = [f"{total}[{split}]" for split in range(splits)]
            while len(parts) > 1:
                parts = [*parts[2:], self.define(name, combined(kind, name, parts[1], parts[0]))]
            value = f"{kind.removeprefix('arg')}_lanes_{name}({parts[0]})" if across else parts[0]
            if where and across:  # the first position among the lanes that hold the best value
                pair = parts[0], f"splat_{name}({value})"
                worse = f"lt_{name}({', '.join(pair if kind == 'argmax' else reversed(pair))})"
                last = f"splat_{running.index_type}({self.dim(extent(reduction.data[1]))})"
                value = f"min_lanes_{running.index_type}(select_{running.index_type}({worse}, {last}, {where}))"
            elif where:
                value = f"__builtin_convertvector({where}, vi64)" if running.vector else where
            self.line(f"{result} = {value};")
        self.known[reduction] = result

    def scalar(self, expr: Expr) -> str:
        """Inside a loop over lanes, an expression that differs by lane stands for this lane's element."""
        if self.lane not in expr.symbols:
            return super().scalar(expr)
        return f"({self.known[expr]}[lane] & 1)" if expr.dtype == BOOL else f"{self.known[expr]}[lane]"

    def vector(self, expr: Expr) -> str:
        name = vector_type(expr.dtype)
        if self.lane not in expr.symbols:
            return f"splat_{name}({self.scalar(expr)})"
        if expr not in self.known and expr.op == "reduce":
            self.reduce(expr)
        elif expr not in self.known:
            text = self._vector_operation(expr)
            self.known[expr] = self.define(name, text) if text else self._by_lanes(expr)
        return self.known[expr]

    def _vector_operation(self, expr: Expr) -> str | None:
        op, name = expr.op, vector_type(operand_type(expr))
        if op == "index" and stride_of(expr.data, self.lane) == 1 and expr.dtype.kind == "i":
            first = self.dim(substitute(expr.data, {self.lane: 0}))
            return f"splat_{name}({first}) + __builtin_convertvector(lane_numbers(), {name})"
        if not has_vector_form(expr) or (op == "load" and not is_contiguous(expr, self.lane)):
            return None
        if op == "load":
            whole = self._transfer("load", expr)
            if (step := stride_of(address_of(expr), self.lane)) == 1 or step is None:
                return whole
            return f"{self.dim(step)} ? {whole} : {self.vector(scalar.substitute(expr, {self.lane: 0}))}"
        args = [self.vector(arg) for arg in expr.args]
        if op == "cast":
            return f"__builtin_convertvector({'-' * (expr.args[0].dtype == BOOL)}{args[0]}, {name})"
        if op in ("neg", "not"):
            return f"{'-' if op == 'neg' else '~'}{args[0]}"
        if op == "div" or (op in INFIX and op not in scalar.PREDICATES):
            return f" {INFIX.get(op, '/')} ".join(args)
        return f"{op}_{name}({', '.join(args)})"

    def _transfer(self, verb: str, access: Expr, *value: str) -> str:
        buffer, first = buffer_of(access), scalar.substitute(access, {self.lane: 0})
        last = position_of(access)[-1] - self.lane.dim
        padded = buffer.padded and exact_quotient(last, self.lanes) is not None
        count = [] if padded or not self.active else [self.active]
        name = "vf16" if buffer.dtype == FLOAT16 else vector_type(buffer.dtype)
        return f"{verb}{'_some' * len(count)}_{name}({', '.join([f'&{self.element(first)}', *value, *count])})"

    @contextmanager
    def _lane_loop(self, expr: Expr) -> Iterator[None]:
        for operand in (*expr.args, *(lookup.expr for lookup in scalar.lookups(expr))):
            (self.vector if self.lane in operand.symbols else self.scalar)(operand)
        with self.scope(f"UNROLL for (int lane = 0; lane < {self.lanes}; lane++)"):
            if self.active and expr.op != "index":
                self.line(f"if (lane >= {self.active}) break;")
            yield

    def _by_lanes(self, expr: Expr) -> str:
        self.line(f"{vector_type(expr.dtype)} {(name := self.fresh('v'))} = {{0}};")
        with self._lane_loop(expr):
            self.line(f"{name}[lane] = {'-' * (expr.dtype == BOOL)}({self.operation(expr)});")
        return name

    def _vector_stores(self) -> None:
        nest = self.body
        values = [self.vector(value) for value in nest.values]
        for target in nest.targets:
            for lookup in scalar.lookups(target):
                (self.vector if self.lane in lookup.symbols else self.scalar)(lookup.expr)
        for target, expr, value in zip(nest.targets, nest.values, values, strict=True):
            if stride_of(address_of(target), self.lane) == 1:
                self.line(f"{self._transfer('store', target, value)};")
                continue
            with self._lane_loop(target):
                self.store(target, self.scalar(expr))
