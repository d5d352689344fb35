"""The registers in which a reduction is taken, and the statements that start, advance and conclude it."""

from collections.abc import Sequence

from onnxloop.graph import scalar
from onnxloop.graph.scalar import BOOL, FLOAT32, INT32, INT64, Expr, index
from onnxloop.graph.symbolic import Dim, Shape, at_most, modulo
from onnxloop.kernels.cpu.builder import Builder, Copies, current, operation
from onnxloop.kernels.ir import extent
from onnxloop.kernels.reductions import finds_position, first_term, flattened, identity, is_product, starts_from_first

_LONGEST_RUN = 128  # terms in one register, which is about as accurate as ONNX Runtime's products


def run_length(group: Sequence[Expr], size: Dim, abreast: int) -> int | None:
    """Each addition rounds at the size of the sum so far, so a long product is added up in runs of so many terms.

    `abreast` terms go to different lanes or registers.
    """
    longest = _LONGEST_RUN * abreast
    if at_most(size, 2 * longest) or not any(map(_goes_in_runs, group)):
        return None
    return next((length for length in range(longest, longest // 2, -abreast) if modulo(size, length) == 0), longest)


def _goes_in_runs(reduction: Expr) -> bool:
    return is_product(reduction) and reduction.dtype == FLOAT32


class Accumulator:
    """It has `splits` partial results for each copy. Its vectors run along the reduction if that is `across`."""

    def __init__(
        self, build: Builder, reduction: Expr, copies: tuple[Copies, ...], splits: int, across: bool, in_runs: bool
    ):
        self.build, self.reduction, self.copies, self.splits, self.across = build, reduction, copies, splits, across
        self.lowered = build.vector if across or build.lane in reduction.symbols else build.value
        start, size = self.lowered(identity(reduction)), extent(reduction.data[1])
        first = self.lowered(index(0, INT32 if start.dtype.shape and at_most(size, 2**30) else INT64))
        self.totals = build.register("total", start.dtype, copies, splits)
        self.where = self._register("where", first) if finds_position(reduction) else None
        self.earlier = self._register("earlier", start) if in_runs and _goes_in_runs(reduction) else None
        with build.each(copies):
            self._restart()
            if self.where:
                build.store(self.where, first)
            if self.earlier:
                build.store(self.earlier, start)

    def _register(self, hint: str, like: Expr) -> Expr:
        return self.build.register(hint, like.dtype, self.copies)(current(self.copies))

    def _partial(self, split: Dim) -> Expr:
        return self.totals((*current(self.copies), split))

    def _restart(self) -> None:
        build, reduction = self.build, self.reduction
        build.store(self._partial(0), self.lowered(identity(reduction)))
        if starts_from_first(reduction):
            with build.unless_empty(extent(reduction.data[1])):
                build.store(self._partial(0), self.lowered(first_term(reduction)))
        for split in range(1, self.splits):
            build.store(self._partial(split), self._partial(0))

    def add(self, at: Shape, strip: Copies) -> None:
        """The term at that position, for the current copy."""
        build, total = self.build, self._partial(strip.copy.dim)
        counters, term = flattened(self.reduction)
        term = scalar.substitute(term, dict(zip(counters, at, strict=True)))
        active = self.across and strip.active and build.active
        mask = Expr("first_lanes", build.vector_type(BOOL), (active,)) if active else None
        if is_product(self.reduction) and term.op == "mul":
            result = operation("fma", *map(self.lowered, term.args), total)
        else:
            result = self._combined(self.lowered(term), total)
        if where := self.where:
            better, here = self._beats(self.lowered(term), total), self.lowered(index(at[-1], where.dtype.base))
            build.store(where, operation("select", operation("and", better, mask) if mask else better, here, where))
        build.store(total, operation("select", mask, result, total) if mask else result)

    def end_run(self) -> None:
        if self.earlier:
            with self.build.each(self.copies):
                self.build.store(self.earlier, self._combined(self._joined(), self.earlier))
                self._restart()

    def conclude(self) -> None:
        build, reduction = self.build, self.reduction
        dtype = build.vector_type(reduction.dtype) if build.lane in reduction.symbols else reduction.dtype
        result = build.register("result", dtype, self.copies)(current(self.copies))
        with build.each(self.copies):
            value = total = self.earlier or self._joined()
            if self.across:
                value = Expr(f"{reduction.data[0].removeprefix('arg')}_lanes", total.dtype.base, (total,))
            if where := self.where:
                if self.across:  # the first position among the lanes that hold the best value
                    last = build.splat(index(extent(reduction.data[1]), where.dtype.base))
                    candidates = operation("select", self._beats(build.splat(value), total), last, where)
                    where = Expr("min_lanes", where.dtype.base, (candidates,))
                value = where if where.dtype == dtype else Expr("cast", dtype, (where,))
            build.store(result, value)
        build.values[reduction] = result

    def _joined(self) -> Expr:
        parts = [*map(self._partial, range(self.splits))]
        while len(parts) > 1:
            parts = [*parts[2:], self.build.let(self._combined(parts[1], parts[0]))]
        return parts[0]

    def _combined(self, x: Expr, total: Expr) -> Expr:
        kind = self.reduction.data[0].removeprefix("arg")
        if kind in ("sum", "prod"):
            return operation("add" if kind == "sum" else "mul", total, x)
        return operation("larger" if kind == "max" else "smaller", x, total)

    def _beats(self, x: Expr, best: Expr) -> Expr:
        return operation("lt", best, x) if self.reduction.data[0] == "argmax" else operation("lt", x, best)
