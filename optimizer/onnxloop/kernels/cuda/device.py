"""One launch as a CUDA function. Statements run on the whole grid, on each block, or on each thread."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto

from onnxloop.graph import scalar
from onnxloop.graph.scalar import Expr
from onnxloop.graph.symbolic import Dim, Symbol, at_most, ceildiv, estimate, exact_quotient, maximum, product
from onnxloop.kernels.cost import work
from onnxloop.kernels.cuda.blocking import ONE_THREAD, Team, chain
from onnxloop.kernels.cuda.schedule import Spread, block_nests, counter_of, kept
from onnxloop.kernels.ir import Block, Branch, Buffer, Check, Nest, Statement, Steps, Tile, buffer_of, extent, walk
from onnxloop.kernels.render import Renderer, c_type, combined, phases

GRID_THREADS, LONE_THREADS = 256, 64
_STATIC_SHARED_BYTES = 40 * 1024
_UNROLLED = 96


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

    def __init__(self, block: Block, homes: dict[Buffer, Tile | None], status: Status, reported: set[Symbol]):
        super().__init__()
        self.homes, self.status, self.reported = homes, status, reported
        self.counts: dict[Symbol, int] = {}  # the word of the status that holds each
        self.level, self.team, self.arrivals = Level.GRID, Team(GRID_THREADS), 0
        self.static_bytes, self.spilled = 0, list[Buffer]()  # the second go wherever the host finds room
        self.exchanged: Dim = 0  # words, for each team and turn
        self.positions: Dim = 1  # threads that have work at once, on the grid
        self._read, self._written = set[Buffer](), set[Buffer]()  # since the last barrier
        self._escape, self._pragmas = "", dict[Symbol, str]()
        inside = set(walk(block))
        whole = Branch(scalar.TRUE, block, ())
        self._private = {buffer for buffer in whole.buffers if homes.get(buffer) in inside}
        self._lone = len(block) == 1 and isinstance(block[0], Tile) and block[0].plan == ONE_THREAD
        self.declared = self.parameters(whole, [buffer for buffer in whole.buffers if buffer not in self._private])
        if status.messages:
            self.line(f"if (failed_before(status, {len(status.messages) + 1})) return;")
        self.line("u64 passed = 0;")
        self.line("u32 turn = 0;")
        self.line("int bad = 0;")
        self._last = block[-1]
        if isinstance(block[0], Tile) and block[0].plan != ONE_THREAD:
            self._on_teams(block[0])
        else:
            self.team = Team(LONE_THREADS if isinstance(block[0], Tile) else GRID_THREADS)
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
    def _dealt(self, axes: Sequence[Symbol], worker: str, workers: str | int, parts: int = 1) -> Iterator[None]:
        total, flat = product(map(extent, axes)), self.fresh("flat")
        first = worker if parts == 1 else f"{worker} / {parts}"
        if self.level is Level.GRID:
            self.positions = maximum(self.positions, total * parts)
        if isinstance(workers, int) and at_most(total * parts, workers):
            header = f"if (const int {flat} = {first}; {flat} < {self.dim(total)})"
        else:
            kind = "int" if isinstance(workers, int) and at_most(total, 2**30) else "i64"
            header = f"for ({kind} {flat} = {first}; {flat} < {self.dim(total)}; {flat} += {workers} / {parts})"
        with self.scope(header):
            for axis in reversed(axes[1:]):
                size = f"({self.dim(extent(axis))})"
                self.known[axis], flat = (
                    self.define("auto", f"{flat} % {size}", "i"),
                    self.define("auto", f"{flat} / {size}", "flat"),
                )
            for axis in axes[:1]:
                self.known[axis] = flat
            yield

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

    def check(self, check: Check) -> None:
        if self.level is Level.THREAD:
            super().check(check)
            return
        self._touch(set(check.reads), set())
        with self._dealt(check.axes, *self._workers()):
            self.fail_if(f"!{self.scalar(check.holds)}", check.message)
        self._stop_if_bad(check)

    def steps(self, steps: Steps) -> None:
        ahead = min(max(512 // max(estimate(work(steps.body)), 1), 1), 16)  # steps whose loads are in flight at once
        self._pragmas[steps.counter] = f"UNROLL_BY({ahead if self.level is Level.THREAD else 1}) "
        self._settle(steps)
        self._touch(set(map(buffer_of, steps.loads)), set())
        super().steps(steps)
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

    def step(self, steps: Steps) -> None:
        with self._maybe(steps, repeats=True):
            self.block(steps.body)

    def piece(self, tile: Tile) -> None:
        with self._maybe(tile, repeats=True):
            super().piece(tile)

    def branch(self, branch: Branch) -> None:
        self._touch(set(map(buffer_of, branch.loads)), set())
        super().branch(branch)

    def arm(self, branch: Branch, block: Block) -> None:
        with self._maybe(branch, repeats=False):
            self.block(block)

    def _on_teams(self, tile: Tile) -> None:
        tiles, self.team = chain(tile), tile.plan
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
            self.piece(tiles[-1])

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
            self.line(f"{self.pointer(buffer, True)} = ({c_type(buffer.dtype)} *)(own + spilled_{position});")

    def tile(self, tile: Tile) -> None:
        tiles = chain(tile)
        if self.level is Level.THREAD or tiles[-1].plan != ONE_THREAD or not tile.parallel:
            self._pragmas[tile.index] = ""
            self._settle(tile)
            super().tile(tile)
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
        """The blocks of a team all have every result; the first one delivers it."""
        if self.team.blocks > 1 and buffer_of(target) not in self._private:
            with self.scope("if (member == 0)"):
                super().store(target, text)
        else:
            super().store(target, text)

    def nest(self, nest: Nest) -> None:
        if self.level is Level.THREAD:
            super().nest(nest)
            return
        plan: Spread = nest.plan
        self._touch(set(nest.reads), set(nest.writes))
        values = [*dict.fromkeys(nest.values)]
        if plan.divided:
            self.line("turn++;")
        with self._positions(nest), self.loops(plan.serial):
            for group in phases(nest):
                self._reduce_together(nest, group)
            with self.scope("if (part == 0)" if plan.parts > 1 else ""):
                for number, value in enumerate(values if plan.divided else ()):
                    self.line(f"publish({self._slot(nest, number, len(values))}, turn, {self.scalar(value)});")
                if not plan.divided:
                    self.stores(nest)
        if plan.divided:
            self._receive(nest, values)

    @contextmanager
    def _positions(self, nest: Nest) -> Iterator[None]:
        axes, parts = [axis for axis in nest.axes if axis not in nest.plan.serial], nest.plan.parts
        with self._dealt(axes, *self._workers(nest.plan.divided), parts):
            if nest.reductions:
                self.line(f"const int part = threadIdx.x % {parts};")
            yield

    @contextmanager
    def _terms(self, counters: list[Symbol], parts: int) -> Iterator[str]:
        """This thread's share of a reduction; yields the number of the term."""
        size, term = extent(counters[0]), self.fresh("term")
        short = isinstance(size, int) and size <= _UNROLLED * parts
        start = "UNROLL for (int" if short else "UNROLL_BY(4) for (i64"
        with self.scope(f"{start} {term} = 0; {term} < {self.dim(ceildiv(size, parts))}; {term}++)"):
            k = self.define("auto", f"{term} * {parts} + part", "k")
            self.known.update(dict.fromkeys(counters, k))
            if exact_quotient(size, parts) is None:
                self.line(f"if ({k} >= {self.dim(size)}) break;")
            yield term

    def _keep_weights(self, nest: Nest) -> None:
        for load in nest.plan.resident:
            if (weights := kept(nest, nest.plan, load)) not in self.known:
                self.known[weights] = name = self.fresh("kept")
                self.line(f"{c_type(load.dtype)} {name}[{weights.registers}];")
                with self._positions(nest), self._terms([counter_of(nest, load)], nest.plan.parts) as term:
                    self.line(f"{name}[{term}] = {self.scalar(load)};")

    def _reduce_together(self, nest: Nest, group: list[Expr]) -> None:
        counters, parts = [reduction.data[1] for reduction in group], nest.plan.parts
        totals = [self.start_reduction(reduction) for reduction in group]
        with self._terms(counters, parts) as term:
            for load in nest.plan.resident:
                if not load.symbols.isdisjoint(counters):
                    self.known[load] = f"{self.known[kept(nest, nest.plan, load)]}[{term}]"
            for reduction, names in zip(group, totals, strict=True):
                self.accumulate(reduction, *names)
        if parts > 1:
            with self.scope(f"UNROLL for (int distance = 1; distance < {parts}; distance *= 2)"):
                for reduction, names in zip(group, totals, strict=True):
                    self._combine(reduction, *names, parts)
        for reduction, (total, where) in zip(group, totals, strict=True):
            self.known[reduction] = where or total

    def _combine(self, reduction: Expr, total: str, where: str, parts: int) -> None:
        kind, name = reduction.data[0], c_type(reduction.args[0].dtype)
        other = self.define(name, f"from_neighbour({total}, distance, {parts})")
        if where:
            there = self.define("i64", f"from_neighbour({where}, distance, {parts})")
            better = f"{other} {'>' if kind == 'argmax' else '<'} {total}"
            self.line(f"if ({better} || ({other} == {total} && {there} < {where})) {where} = {there};")
        self.line(f"{total} = {combined(kind, name, other, total)};")

    # Exchanges within a team. Turns alternate between two halves: a block is never more than one turn ahead.

    def _half(self) -> str:
        return f"exchange + (blockIdx.x / {self.team.blocks} * 2 + turn % 2) * exchange_words"

    def _slot(self, nest: Nest, number: int, count: int) -> str:
        flat: Dim = number
        for axis in nest.axes:
            flat = flat * extent(axis) + axis.dim
        self.exchanged = maximum(self.exchanged, self.team.blocks + count * product(map(extent, nest.axes)))
        return f"{self._half()} + {self.dim(flat + self.team.blocks)}"

    def _wait(self, slots: list[str]) -> list[str]:
        words = [self.fresh("word") for _ in slots]
        self.line(f"u64 {', '.join(words)};")
        with self.scope("for (;;)"):
            for word, slot in zip(words, slots, strict=True):
                self.line(f"{word} = peek({slot});")
            self.line(f"if (!({' || '.join(f'is_stale({word}, turn)' for word in words)})) break;")
            self.line("WAIT();")
        return words

    def _receive(self, nest: Nest, values: list[Expr]) -> None:
        threads, blocks = self.team.threads, self.team.blocks
        positions = product(map(extent, nest.axes))
        if nest.reads.keys() & nest.writes.keys():  # one thread reads a state, and another stores its new value
            self._barrier()
        if nest.plan.serial or not at_most(threads * (blocks - 1) + 1, positions * nest.plan.parts):
            self.line(f"if (threadIdx.x == 0) publish({self._half()} + member, turn, 0);")  # a block may have no share
            with self.scope(f"if (threadIdx.x >= {threads - blocks})"):
                self._wait([f"{self._half()} + {threads - 1} - threadIdx.x"])
        with self._dealt(nest.axes, *self._workers()):
            words = self._wait([self._slot(nest, number, len(values)) for number in range(len(values))])
            self.known.update({value: f"value_in({word})" for value, word in zip(values, words, strict=True)})
            self.stores(nest)
        self._barrier()
