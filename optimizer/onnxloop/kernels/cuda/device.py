"""One launch as a CUDA function. Statements run on the whole grid, on each block, or on each thread."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto

from onnxloop.graph import scalar
from onnxloop.graph.scalar import Expr
from onnxloop.graph.symbolic import Dim, Symbol, at_most, ceildiv, estimate, exact_quotient, maximum, product
from onnxloop.kernels.codegen.render import Renderer, c_type, combined
from onnxloop.kernels.cost import work
from onnxloop.kernels.cuda.blocking import ONE_THREAD, Team, chain
from onnxloop.kernels.cuda.exchange import Turn
from onnxloop.kernels.cuda.mapping import WARP, Spread, block_nests, counter_of, kept
from onnxloop.kernels.ir import Block, Branch, Buffer, Check, Nest, Statement, TileLoop, While, buffer_of, extent, walk
from onnxloop.kernels.reductions import phases

GRID_THREADS, LONE_THREADS = 256, 64
_STATIC_SHARED_BYTES = 40 * 1024
_UNROLLED = 96
_TERMS_AHEAD = 16


class Level(Enum):
    GRID = auto()
    BLOCK = auto()
    THREAD = auto()


@dataclass
class Status:
    """The words through which the launches of one kernel report: a failed check, then counts and barriers."""

    messages: list[str] = field(default_factory=list)
    words: int = 1

    def claim(self) -> int:
        self.words += 1
        return self.words - 1

    @property
    def is_used(self) -> bool:
        return bool(self.messages) or self.words > 1


class Launch(Renderer):
    """`block` is one tile, or statements for the whole grid. `reported` are the counts that the host needs."""

    def __init__(self, block: Block, homes: dict[Buffer, TileLoop | None], status: Status, reported: set[Symbol]):
        super().__init__()
        self.homes, self.status, self.reported = homes, status, reported
        self.counts: dict[Symbol, int] = {}  # the word of the status that holds each
        self.level, self.team, self.arrivals = Level.GRID, Team(GRID_THREADS), 0
        self.static_bytes, self.spilled = 0, list[Buffer]()  # the second go wherever the host finds room
        self.exchanged: Dim = 0  # words, for each team and turn
        self.positions: Dim = 1  # threads that have work at once, on the grid
        self._read, self._written = set[Buffer](), set[Buffer]()  # since the last barrier
        self._own_share = False  # whether the blocks of a team store different elements
        self._escape, self._pragmas = "", dict[Symbol, str]()
        inside = set(walk(block))
        whole = Branch(scalar.TRUE, block, ())
        self._private = {buffer for buffer in whole.buffers if homes.get(buffer) in inside}
        self._lone = len(block) == 1 and isinstance(block[0], TileLoop) and block[0].plan == ONE_THREAD
        self.declared = self.parameters(whole, [buffer for buffer in whole.buffers if buffer not in self._private])
        for buffer in whole.buffers:
            if buffer in self.declared and buffer.is_scratch:
                self.line(f"{self.known[buffer]} = aligned({self.known[buffer]});")
        if status.messages:
            self.line(f"if (failed_before(status, {len(status.messages) + 1})) return;")
        self.line("u64 passed = 0;")
        self.line("u32 turn = 0;")
        self.line("int bad = 0;")
        self._last = block[-1]
        if isinstance(block[0], TileLoop) and block[0].plan != ONE_THREAD:
            self._on_teams(block[0])
        else:
            self.team = Team(LONE_THREADS if isinstance(block[0], TileLoop) else GRID_THREADS)
            self.block(block)

    def pointer(self, buffer: Buffer, writable: bool) -> str:
        """A restricted pointer lets the compiler move accesses across barriers."""
        declaration = super().pointer(buffer, writable)
        return declaration.replace("__restrict ", "") if writable and not self._lone else declaration

    def pragma(self, axis: Symbol) -> str:
        short = isinstance(axis.limit, int) and axis.limit <= _UNROLLED
        return self._pragmas.get(axis, "UNROLL " if short else "")

    # Dealing positions to threads

    def _workers(self, divided: bool = False) -> tuple[str, str | int]:
        if self.level is Level.GRID:
            return "(blockIdx.x * (i64)blockDim.x + threadIdx.x)", "((i64)gridDim.x * blockDim.x)"
        if divided:
            return f"(member * {self.team.threads} + (int)threadIdx.x)", self.team.threads * self.team.blocks
        return "(int)threadIdx.x", self.team.threads

    @contextmanager
    def _dealt(
        self, axes: Sequence[Symbol], worker: str, workers: str | int, parts: int = 1, rounds: int = 1
    ) -> Iterator[str]:
        """Warps that shuffle stay whole: spare threads repeat the last position. Yields which threads store."""
        total, flat = product(map(extent, axes)), self.fresh("flat")
        padded = total if parts == 1 else ceildiv(total, WARP // parts) * (WARP // parts)
        first = worker if parts == 1 else f"{worker} / {parts}"
        if self.level is Level.GRID:
            self.positions = maximum(self.positions, total * parts)
        if isinstance(workers, int) and at_most(total * parts, workers):
            header = f"if (const int {flat} = {first}; {flat} < {self.dim(padded)})"
        else:
            kind = "int" if isinstance(workers, int) and at_most(total, 2**30) else "i64"
            header = f"for ({kind} {flat} = {first}; {flat} < {self.dim(padded)}; {flat} += {workers} / {parts})"
        with ExitStack() as stack:
            if rounds > 1:
                lap = self.fresh("round")
                stack.enter_context(self.scope(f"UNROLL for (int {lap} = 0; {lap} < {rounds}; {lap}++)"))
                full = f"{lap} < {total} / {workers}"
                header = f"if (const int {flat} = {first} + {lap} * {workers}; {full} || {flat} < {total})"
            stack.enter_context(self.scope(header))
            stores = ["part == 0"] * (parts > 1)
            if padded != total:
                stores.append(f"{flat} < {self.dim(total)}")
                flat = self.define("auto", f"{stores[-1]} ? {flat} : {self.dim(total - 1)}", "flat")
            self._unflatten(axes, flat)
            yield " && ".join(stores)

    def _unflatten(self, axes: Sequence[Symbol], flat: str) -> None:
        for axis in reversed(axes[1:]):
            size = f"({self.dim(extent(axis))})"
            self.known[axis], flat = (
                self.define("auto", f"{flat} % {size}", "i"),
                self.define("auto", f"{flat} / {size}", "flat"),
            )
        for axis in axes[:1]:
            self.known[axis] = flat

    # Barriers

    def _barrier(self) -> None:
        if self.level is Level.GRID:
            self.arrivals = self.arrivals or self.status.claim()
            self.line(f"grid_barrier(status + {self.arrivals}, &passed);")
        else:
            self.line("__syncthreads();")
        self._read, self._written = set(), set()

    def _touch(self, reads: set[Buffer], writes: set[Buffer]) -> None:
        if self.level is not Level.THREAD:
            if self._written & (reads | writes) or self._read & writes:
                self._barrier()
            self._read, self._written = self._read | reads, self._written | writes

    def _settle(self, statement: Statement) -> None:
        """A barrier, unless nothing since the last one concerns `statement`."""
        if self.level is not Level.THREAD:
            handed_on = self._written & statement.reads.keys()
            if handed_on or self._read & statement.writes.keys():
                self._barrier()

    def _stop_if_bad(self, statement: Statement) -> None:
        self.line("if (bad) fail(status, bad);")
        if self.level is Level.BLOCK:
            self.line("if (__syncthreads_or(bad)) return;")
            self._read, self._written = set(), set()
        elif statement is not self._last:  # all must have looked before any can fail a later check
            self._barrier()
            self.line("bad = peek(status) != 0;")
            self._barrier()
            self.line("if (bad) return;")

    # Statements

    def fail_if(self, condition: str, message: str) -> None:
        self.status.messages.append(message)
        self.line(f"if ({condition}) {{ bad = {len(self.status.messages)}; {self._escape}}}")

    def emit_check(self, check: Check) -> None:
        if self.level is Level.THREAD:
            super().emit_check(check)
            return
        if self.level is Level.BLOCK and not check.axes and not check.loads:  # all threads come to the same verdict
            with self.scope():
                self.fail_if(f"!{self.scalar(check.holds)}", check.message)
            self.line("if (bad) return fail(status, bad);")
            return
        self._touch(set(check.reads), set())
        with self._dealt(check.axes, *self._workers()):
            self.fail_if(f"!{self.scalar(check.holds)}", check.message)
        self._stop_if_bad(check)

    def emit_while(self, steps: While) -> None:
        ahead = min(max(512 // max(estimate(work(steps.body)), 1), 1), 16)  # steps whose loads are in flight at once
        self._pragmas[steps.counter] = f"UNROLL_BY({ahead if self.level is Level.THREAD else 1}) "
        self._settle(steps)
        self._touch(set(map(buffer_of, steps.loads)), set())
        super().emit_while(steps)
        self._touch(set(map(buffer_of, steps.loads)), set())
        if (count := steps.count) and count in self.reported:
            self.counts[count] = word = self.status.claim()
            self.line(f"if (blockIdx.x == 0 && threadIdx.x == 0) status[{word}] = {self.known[count]};")

    @contextmanager
    def _maybe(self, statement: Statement, repeats: bool) -> Iterator[None]:
        """Around a block that may not run, or run again."""
        before = self._read, self._written
        yield
        if repeats:
            self._settle(statement)
        self._read, self._written = self._read | before[0], self._written | before[1]

    def step(self, steps: While) -> None:
        with self._maybe(steps, repeats=True):
            self.block(steps.body)

    def tile_body(self, tile: TileLoop) -> None:
        with self._maybe(tile, repeats=True):
            super().tile_body(tile)

    def emit_branch(self, branch: Branch) -> None:
        self._touch(set(map(buffer_of, branch.loads)), set())
        super().emit_branch(branch)

    def arm(self, branch: Branch, block: Block) -> None:
        with self._maybe(branch, repeats=False):
            self.block(block)

    def _on_teams(self, tile: TileLoop) -> None:
        tiles, self.team = chain(tile), tile.plan_as(Team)
        self.line(f"const int member = blockIdx.x % {self.team.blocks};")
        self._place(
            [b for b in tile.buffers if b in self._private and getattr(self.homes[b], "plan", None) != ONE_THREAD]
        )
        self.level = Level.BLOCK
        with self._dealt(
            [t.index for t in tiles], f"blockIdx.x / {self.team.blocks}", f"gridDim.x / {self.team.blocks}"
        ):
            for nest in block_nests(tiles[-1].body):
                self._keep_weights(nest)
            self.tile_body(tiles[-1])

    def _place(self, buffers: list[Buffer]) -> None:
        for buffer in sorted(buffers, key=lambda buffer: estimate(buffer.bytes)):
            if isinstance(size := buffer.bytes, int) and self.static_bytes + size <= _STATIC_SHARED_BYTES:
                self.line(
                    f"{self.pointer(buffer, True)} = ({c_type(buffer.dtype)} *)(shared_memory + {self.static_bytes});"
                )
                self.static_bytes += -(-size // 16) * 16
            else:
                self.spilled.append(buffer)
        if self.spilled:
            self.line(f"char *own = spill ? spill + blockIdx.x * spill_bytes : shared_memory + {self.static_bytes};")
        for position, buffer in enumerate(self.spilled):
            self.line(f"{self.pointer(buffer, True)} = aligned(({c_type(buffer.dtype)} *)(own + spilled_{position}));")

    def emit_tile_loop(self, tile: TileLoop) -> None:
        tiles = chain(tile)
        if self.level is Level.THREAD or tiles[-1].plan != ONE_THREAD or not tile.parallel:
            self._pragmas[tile.index] = ""
            self._settle(tile)
            super().emit_tile_loop(tile)
            return
        own = [buffer for buffer in tile.buffers if self.homes.get(buffer) in tiles]
        self._touch(set(tile.reads).difference(own), set(tile.writes).difference(own))
        level, label = self.level, self.fresh("stopped")
        with self._dealt([t.index for t in tiles], *self._workers()):
            self.level, self._escape = Level.THREAD, f"goto {label}; "
            for buffer in own:
                self.local(buffer)
            for inner in tiles:
                self.bind_rest(inner)
            self.block(tiles[-1].body)
        self.level, self._escape = level, ""
        if tile.checks:
            self.line(f"{label}:")
            self._stop_if_bad(tile)

    def store(self, target: Expr, text: str) -> None:
        """Where the blocks of a team all have a result, the first one delivers it."""
        if self.team.blocks > 1 and not self._own_share and buffer_of(target) not in self._private:
            with self.scope("if (member == 0)"):
                super().store(target, text)
        else:
            super().store(target, text)

    def emit_nest(self, nest: Nest) -> None:
        if self.level is Level.THREAD:
            super().emit_nest(nest)
            return
        plan = nest.plan_as(Spread)
        self._touch(set(nest.reads), set(nest.writes))
        if not plan.exchange:
            self._own_share = plan.divided
            self._compute(nest, lambda: self.stores(nest))
            self._own_share = False
            return
        turn = Turn(self, self.team, nest)
        self.exchanged = maximum(self.exchanged, turn.words)
        turn.begin()
        self._compute(nest, turn.publish)
        if nest.reads.keys() & nest.writes.keys():  # one thread reads a state, and another stores its new value
            self._barrier()
        for flat in turn.arrivals():
            self._unflatten(nest.axes, flat)
            self.stores(nest)
        self._barrier()

    def _compute(self, nest: Nest, deliver: Callable[[], None]) -> None:
        with self._positions(nest) as delivers, self.loops(nest.plan_as(Spread).serial):
            for load in nest.plan_as(Spread).resident:
                if not counter_of(nest, load):
                    self.known[load] = f"{self.known[kept(nest, nest.plan_as(Spread), load)]}[0]"
            for group in phases(nest):
                self._reduce_together(nest, group)
            with self.scope(delivers and f"if ({delivers})"):
                deliver()

    @contextmanager
    def _positions(self, nest: Nest) -> Iterator[str]:
        axes, parts = (
            [axis for axis in nest.axes if axis not in nest.plan_as(Spread).serial],
            nest.plan_as(Spread).parts,
        )
        with self._dealt(
            axes, *self._workers(nest.plan_as(Spread).divided), parts, nest.plan_as(Spread).rounds
        ) as stores:
            if nest.reductions:
                self.line(f"const int part = threadIdx.x % {parts};")
            yield stores

    @contextmanager
    def _terms(self, counters: list[Symbol], plan: Spread) -> Iterator[str]:
        """This thread's share of a reduction; yields the number of the term, where there is a fixed count of them."""
        size, term, parts = extent(counters[0]), self.fresh("term"), plan.parts
        if not isinstance(size, int):
            k = self.fresh("k")
            with self.scope(f"UNROLL_BY(4) for (i64 {k} = part; {k} < {self.dim(size)}; {k} += {parts})"):
                self.known.update(dict.fromkeys(counters, k))
                yield ""
            return
        short = size <= _UNROLLED * parts or any(not load.symbols.isdisjoint(counters) for load in plan.resident)
        start = "UNROLL for (int" if short else f"UNROLL_BY({_TERMS_AHEAD}) for (i64"
        vector = plan.vector_for(size)
        with self.scope(f"{start} {term} = 0; {term} < {self.dim(ceildiv(size, parts))}; {term}++)"):
            within = f"({term} / {vector} * {parts} + part) * {vector} + {term} % {vector}"
            k = self.define("auto", within if vector > 1 else f"{term} * {parts} + part", "k")
            self.known.update(dict.fromkeys(counters, k))
            if exact_quotient(size, parts) is None:
                self.line(f"if ({k} >= {self.dim(size)}) break;")
            yield term

    def _keep_weights(self, nest: Nest) -> None:
        for load in nest.plan_as(Spread).resident:
            if (weights := kept(nest, nest.plan_as(Spread), load)) not in self.known:
                self.known[weights] = name = self.fresh("kept")
                self.line(f"{c_type(load.dtype)} {name}[{weights.length}];")
                counter = counter_of(nest, load)
                with (
                    self._positions(nest),
                    self._terms([counter], nest.plan_as(Spread)) if counter else nullcontext("0") as term,
                ):
                    self.line(f"{name}[{term}] = {self.scalar(load)};")

    def _reduce_together(self, nest: Nest, group: list[Expr]) -> None:
        counters, parts = [reduction.data[1] for reduction in group], nest.plan_as(Spread).parts
        totals = [self.start_reduction(reduction) for reduction in group]
        count = nest.plan_as(Spread).accumulators_for(extent(counters[0]))
        partial = {r: self.fresh("partial") for r in group if r.data[0] == "sum" and count > 1}
        for reduction, name in partial.items():
            self.line(f"{c_type(reduction.dtype)} {name}[{count}] = {{}};")
        with self._terms(counters, nest.plan_as(Spread)) as term:
            for load in nest.plan_as(Spread).resident:
                if not load.symbols.isdisjoint(counters):
                    self.known[load] = f"{self.known[kept(nest, nest.plan_as(Spread), load)]}[{term}]"
            for reduction, (total, where) in zip(group, totals, strict=True):
                self.accumulate(
                    reduction, f"{partial[reduction]}[{term} % {count}]" if reduction in partial else total, where
                )
        for reduction, (total, _) in zip(group, totals, strict=True):
            if reduction in partial:
                self.line(f"{total} = sum_of<{count}>({partial[reduction]});")
        if parts > 1:
            with self.scope(f"UNROLL for (int distance = 1; distance < {parts}; distance *= 2)"):
                for reduction, names in zip(group, totals, strict=True):
                    self._combine(reduction, *names)
        for reduction, (total, where) in zip(group, totals, strict=True):
            self.known[reduction] = self.define("i64", where) if where else total

    def position_type(self, reduction: Expr) -> str:
        return "int" if at_most(extent(reduction.data[1]), 2**30) else "i64"

    def _combine(self, reduction: Expr, total: str, where: str) -> None:
        kind, name = reduction.data[0], c_type(reduction.args[0].dtype)
        other = self.define(name, f"from_neighbour({total}, distance)")
        if where:
            there = self.define("auto", f"from_neighbour({where}, distance)")
            better = f"{other} {'>' if kind == 'argmax' else '<'} {total}"
            self.line(f"{where} = ({better}) | ({other} == {total}) & ({there} < {where}) ? {there} : {where};")
        self.line(f"{total} = {combined(kind, name, other, total)};")
