"""Fetches the inputs of a loop's steps before they are needed: a load from far away takes longer than most steps."""

from onnxloop.analysis.machine import GPU
from onnxloop.graph import scalar
from onnxloop.graph.scalar import Expr, index
from onnxloop.graph.symbolic import Dim, Shape, Symbol, at_most, ceildiv, estimate, floordiv, maximum, minimum, product
from onnxloop.kernels.cost import counters_of, work
from onnxloop.kernels.cuda.ir import ONE_THREAD, WHOLE_GRID
from onnxloop.kernels.ir import Block, Branch, Buffer, Check, Nest, Statement, TileLoop, While, buffer_of, extent, span

_SHARED_STEPS = 64
_UNROLLED_WORK = 768


def stage_inputs(block: Block) -> Block:
    def visit(statement: Statement) -> Statement:
        if isinstance(statement, TileLoop) and statement.plan != WHOLE_GRID:
            stage = _in_registers if statement.plan == ONE_THREAD else _in_shared_memory
            statement = statement.with_bodies(stage_inputs)
            return statement.with_bodies(lambda b: (p for s in b for p in (stage(s) if isinstance(s, While) else [s])))
        return statement.with_bodies(stage_inputs)

    return tuple(map(visit, block))


class _Rows:
    """The loads that depend on the step alone. Each reads one row in a step, and equal rows are fetched once."""

    def __init__(self, steps: While):
        self.steps = steps
        self.axes: dict[Shape, tuple[Symbol, ...]] = {}
        self.shapes: dict[Expr, Shape] = {}  # of each row, which is a load over the axes for that shape
        self.uses: dict[Expr, tuple[Expr, Shape]] = {}  # the row that each load reads, and where
        guarded = any(isinstance(statement, Check) and not statement.loads for statement in steps.body)
        grows = any(steps.counter in statement.substituted({steps.counter: 0}).symbols for statement in steps.body)
        if not (steps.count or steps.loads or guarded or grows or at_most(steps.stop.data, 4)):
            for nest in (statement for statement in steps.body if isinstance(statement, Nest)):
                self._add(nest)
        self.elements = sum(estimate(product(shape)) for shape in self.shapes.values())

    def _add(self, nest: Nest) -> None:
        own = (*nest.axes, *sorted(counters_of(nest), key=lambda counter: counter.key))
        for load in nest.loads:
            axes = [axis for axis in own if axis in load.symbols]
            shape, others = tuple(map(extent, axes)), load.symbols.difference(axes, self.steps.symbols)
            fixed = all(isinstance(size, int) for size in shape) and not scalar.lookups(load)
            if fixed and others == {self.steps.counter} and buffer_of(load) not in self.steps.writes:
                common = self.axes.setdefault(shape, tuple(Symbol("i", limit=size) for size in shape))
                row = scalar.substitute(load, {old: new.dim for old, new in zip(axes, common, strict=True)})
                self.shapes[row], self.uses[load] = shape, (row, tuple(axis.dim for axis in axes))

    def buffers(self, length: int) -> dict[Expr, Buffer]:
        return {row: Buffer("staged", row.dtype, (length, *shape)) for row, shape in self.shapes.items()}

    def fetch(self, buffers: dict[Expr, Buffer], start: Dim, length: int) -> Block:
        """Rows of one shape share a nest, so that they are in flight together. The last step stands for later ones."""
        nests, step = [], Symbol("i", limit=length)
        source = {self.steps.counter: minimum(start + step.dim, self.steps.stop.data - 1)}
        for shape, axes in self.axes.items():
            rows = [row for row in buffers if self.shapes[row] == shape]
            targets = tuple(buffers[row](tuple(axis.dim for axis in (step, *axes))) for row in rows)
            nests.append(Nest((step, *axes), targets, tuple(scalar.substitute(row, source) for row in rows)))
        return tuple(nests)

    def step(self, buffers: dict[Expr, Buffer], start: Dim, offset: Dim) -> Block:
        """The loop's body at step `start + offset`, given the rows from `start` on."""
        moves = {load: buffers[row]((offset, *at)) for load, (row, at) in self.uses.items()}
        change = scalar.rewriter(lambda expr: moves.get(expr, expr))
        return tuple(s.with_exprs(change).substituted({self.steps.counter: start + offset}) for s in self.steps.body)


def _in_shared_memory(steps: While) -> Block:
    """A barrier ends each phase of a step, so a block cannot hide a load. It waits once for a chunk of steps."""
    rows = _Rows(steps)
    if not 0 < rows.elements <= GPU.shared_staging_elements // 4:
        return (steps,)
    total, length = steps.stop.data, min(GPU.shared_staging_elements // rows.elements, _SHARED_STEPS)
    chunk, rest = Symbol("tile", limit=ceildiv(total, length)), Symbol("rest", limit=length + 1)
    step, buffers, start = Symbol("step", limit=rest.dim), rows.buffers(length), chunk.dim * length
    body = (*rows.fetch(buffers, start, length), While(step, index(rest.dim), rows.step(buffers, start, step.dim)))
    return (TileLoop(chunk, total, length, rest, body, parallel=False),)


def _in_registers(steps: While) -> Block:
    """A thread fetches the next chunk of steps while it runs this one, unrolled. What is left runs as it was."""
    rows = _Rows(steps)
    if not 0 < rows.elements <= GPU.prefetch_registers or any(statement.bodies for statement in steps.body):
        return (steps,)
    unrolled = min(max(_UNROLLED_WORK // estimate(work(steps.body)), 1), GPU.loads_in_flight)
    length = min(GPU.prefetch_registers // rows.elements, unrolled)
    chunks = floordiv(maximum(steps.stop.data, 0), length)
    chunk, step, now, ahead = Symbol("step"), Symbol("step"), rows.buffers(length), rows.buffers(length)
    fetch, start = rows.fetch(ahead, (chunk.dim + 1) * length, length), chunk.dim * length
    arrive = [_copy(ahead[row], now[row]) for row in now]
    body = (*arrive, *fetch, *(s for offset in range(length) for s in rows.step(now, start, offset)))
    whole = Branch(index(chunks) > 0, (*rows.fetch(ahead, 0, length), While(chunk, index(chunks), body)), ())
    left = tuple(statement.substituted({steps.counter: chunks * length + step.dim}) for statement in steps.body)
    return (whole, While(step, index(steps.stop.data - chunks * length), left)) if length > 1 else (whole,)


def _copy(source: Buffer, target: Buffer) -> Nest:
    axes, at = span(source.shape)
    return Nest(axes, (target(at),), (source(at),))
