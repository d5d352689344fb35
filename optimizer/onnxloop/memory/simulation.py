"""Replays what ONNX Runtime allocates and releases in one run on the CPU. Inputs and weights do not count.

A loop with slices stands for a Scan, which writes each step into its results. One without stands for a Loop, which
keeps each step's tensors and joins them at the end.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxloop.graph.ir import SEQUENCE, TENSOR, Graph, Node, Value
from onnxloop.graph.loop import UNLIMITED, Carry, Loop
from onnxloop.graph.protos import GENERAL
from onnxloop.graph.symbolic import TYPICAL_SIZE, Dim, ceildiv, floordiv, maximum, product
from onnxloop.memory.arena import GRAIN, Arena, Chunk
from onnxloop.memory.buffers import BufferPlan, pattern_bytes, plan_buffers
from onnxloop.memory.liveness import bytes_of
from onnxloop.memory.order import default_order
from onnxloop.memory.sizes import Sizes
from onnxloop.ops.recurrent import GATES, is_cell

_ROW_RECORD = 400  # bytes on the heap for each tensor that a Loop or a sequence keeps
_SAMPLES = 8  # steps of a Loop that are replayed
_LUMPS = 16  # in which the rows of the steps between two of those are allocated

Scratch = Callable[[Node], Dim | None]  # the working memory of an If whose first branch defines a kernel
Written = dict[Node, list[Carry]]  # the carries that each Loop has in the file, where passes removed some


@dataclass(eq=False)
class Allocation:
    name: str
    size: Dim
    bytes: int
    chunks: list[Chunk] = field(default_factory=list)
    on_heap: bool = False


class Moment(NamedTuple):
    node: Node
    bytes: int


def _replays(loop: Loop, outermost: int) -> int:
    """How many steps stand for all. Deep in a nest one must do, or the time would double with each level."""
    depth = sum(isinstance(scope.parent, Loop) for scope in loop.graph.scopes())
    return outermost if not depth else 2 if depth < 4 else 1


class Simulation:
    def __init__(
        self, graph: Graph, sizes: Sizes, scratch: Scratch = lambda node: None, written: Written | None = None
    ):
        self.sizes, self._scratch, self._written = sizes, scratch, written or {}
        self.timeline: dict[Node, int] = {}  # the most bytes that are live while each node runs
        self.peak: Moment | None = None
        self.at_peak: list[Allocation] = []
        self.unknown: dict[str, None] = {}  # the names of what has a guessed size
        self._arena, self._live = Arena(), dict[Allocation, None]()
        self._bytes = self._on_heap = self._most_on_heap = 0
        self._plans: dict[Graph, tuple[list[Node], BufferPlan]] = {}
        self._in_pattern: set[Value] = set()
        self.outputs = [allocation for allocation in self._run(graph) if allocation]

    @property
    def peak_bytes(self) -> int:
        return self.peak.bytes if self.peak else 0

    @property
    def allocated_bytes(self) -> int:
        """The peak, and what the arena could not use again."""
        return self._arena.touched + self._most_on_heap

    def _take(self, name: str, size: Dim | None, pieces: int = 1, on_heap: bool = False) -> Allocation:
        """In so many equal pieces of the arena, unless it is on the heap."""
        if size is None or not self.sizes.knows(size):
            self.unknown[name] = None
        allocation = Allocation(name, self.sizes.resolved(size or 0), self.sizes.number(size or 0), on_heap=on_heap)
        if allocation.bytes:
            allocation.chunks = [self._arena.take(allocation.bytes // pieces) for _ in range(0 if on_heap else pieces)]
            self._on_heap += allocation.bytes * on_heap
            self._most_on_heap = max(self._most_on_heap, self._on_heap)
            self._bytes += allocation.bytes
            self._live[allocation] = None
        return allocation

    def _take_for(self, value: Value) -> Allocation:
        empty = value.made_by("SequenceEmpty")
        return self._take(value.name, 0 if empty else bytes_of(value), pieces=int(value not in self._in_pattern))

    def _give(self, allocations: Iterable[Allocation | None]) -> None:
        for allocation in allocations:
            if allocation in self._live:
                del self._live[allocation]
                self._bytes -= allocation.bytes
                self._on_heap -= allocation.bytes * allocation.on_heap
                for chunk in allocation.chunks:
                    self._arena.give(chunk)

    def _note(self, node: Node) -> None:
        self.timeline[node] = max(self.timeline.get(node, 0), self._bytes)
        if self.peak is None or self._bytes > self.peak.bytes:
            self.peak, self.at_peak = Moment(node, self._bytes), list(self._live)

    def _run(self, graph: Graph, in_place: bool = False) -> list[Allocation | None]:
        """The graph's outputs; none if it writes them `in_place`, into memory that the caller has."""
        block = self._pattern(graph) if graph in self._plans else None
        if graph not in self._plans:
            self._plans[graph] = (order := default_order(graph)), plan_buffers(graph, order)
        order, plan = self._plans[graph]
        placed = set(graph.outputs) if in_place else set()
        held: dict[Value, Allocation | None] = {}
        for position, node in enumerate(order):
            fresh = [value for value in node.outputs if value in plan.owners and value not in placed]
            held |= self._execute(node, fresh)
            self._give(held.pop(value, None) for value in plan.released[position])
        if block:
            self._arena.give(block)
        returned = [] if in_place else graph.outputs
        copies = [held.pop(value) if value in held else self._take_for(value) for value in returned]
        if order and not in_place:
            self._note(order[-1])
        self._give(held.values())
        return copies

    def _pattern(self, graph: Graph) -> Chunk | None:
        written = self._written.get(graph.parent, ()) if graph.parent else ()
        if any(value.type != TENSOR for value in [*graph.inputs, *(carry.current for carry in written)]):
            return None
        order, plan = self._plans[graph]
        inner = {
            value for value in plan.owners.difference(graph.outputs) if not (value.producer and value.producer.bodies)
        }
        self._in_pattern |= inner
        return self._arena.take(pattern_bytes(order, plan, {value: self.sizes.bytes(value) for value in inner}))

    def _execute(self, node: Node, fresh: list[Value]) -> dict[Value, Allocation | None]:
        """Allocates those of the node's outputs that are `fresh`."""
        if (scratch := self._scratch(node)) is not None:
            self._take(f"working memory of {node.name}", scratch, on_heap=True)  # a kernel keeps it for the next run
            self._learn_inside(node)
        elif isinstance(node, Loop):
            return self._loop(node, fresh)
        elif node.op == "If" and not node.domain:
            return self._branch(node, fresh)
        elif node.bodies:
            self.unknown[str(node)] = None
        elif node.op == "Range" and None not in (bounds := [value.item for value in node.inputs]):
            start, stop, stride = bounds
            if isinstance(stride, int) and stride > 0:
                self.sizes.learn(node.output, 0, maximum(ceildiv(stop - start, stride), 0))  # type: ignore[operator]
        results: dict[Value, Allocation | None] = {value: self._take_for(value) for value in fresh}
        workspace = self._take(f"working memory of {node}", _workspace(node))
        self._note(node)
        self._give([workspace])
        return results

    def _branch(self, node: Node, fresh: list[Value]) -> dict[Value, Allocation | None]:
        """Where the condition is not known, each branch that usual inputs may take runs. The larger results stay."""
        branches = [node.attrs["then_branch"], node.attrs["else_branch"]]
        if (verdict := self.sizes.verdict(node.inputs[0])) is not None:
            branches = [branches[not verdict]]
        elif branches[0].name == GENERAL:
            branches = branches[1:]
        results: list[Allocation | None] = []
        for branch in sorted(branches, key=lambda branch: sum(map(self.sizes.bytes, branch.outputs))):
            self._give(results)
            results = self._run(branch, in_place=not fresh)
            for value, source in zip(node.outputs, branch.outputs, strict=True):
                self.sizes.learn_shape(value, source)
        by_value = dict(zip(node.outputs, results, strict=False))
        self._give(allocation for value, allocation in by_value.items() if value not in fresh)
        return {value: by_value[value] for value in fresh}

    def _loop(self, loop: Loop, fresh: list[Value]) -> dict[Value, Allocation | None]:
        self._learn_last_step(loop)
        results: dict[Value, Allocation | None]
        if loop.slices:
            temporary = [self._take_for(value) for carry in loop.carries for value in (carry.current, carry.next)]
            results = {}
            for step in range(min(self.sizes.number(loop.trips), _replays(loop, 3))):
                self._run(loop.body, in_place=True)
                if not step:  # the first step tells the shape of the results
                    results = {value: self._take_for(value) for value in fresh}
        else:
            temporary = self._steps(loop)
            removed = [c for c in self._written.get(loop, ()) if c.current not in loop.body.inputs]
            temporary += [self._take(c.final.name, bytes_of(c.initial) or 0) for c in removed]  # a Loop copies each
            results = {value: self._take_for(value) for value in fresh}
        self._note(loop)
        self._give(temporary)
        return results

    def _steps(self, loop: Loop) -> list[Allocation]:
        """A few steps stand for all, with the rows of the others in between. Returns what they leave behind."""
        steps = self.sizes.number(loop.trips)
        samples = min(steps, _replays(loop, _SAMPLES))
        rows = [self._take(f"rows of {x.name}", _ROW_RECORD * loop.trips, on_heap=True) for _, x in loop.stacks]
        states: list[Allocation | None] = []
        for sample in range(samples):
            count = floordiv(loop.trips + sample, samples)
            for element, stacked in loop.stacks:
                row = None if (size := bytes_of(element)) is None else ceildiv(self.sizes.resolved(size), GRAIN) * GRAIN
                pieces = min(self.sizes.number(count - 1), _LUMPS)
                rows.append(self._take(f"rows of {stacked.name}", row and row * (count - 1), pieces))
            outputs = self._run(loop.body)
            self._give(states)
            states = outputs[: 1 + len(loop.carries)]
            rows += filter(None, outputs[len(states) :])
        return [*rows, *filter(None, states)]

    def _learn_inside(self, kernel: Node) -> None:
        body = kernel.attrs["then_branch"]
        for node in body.walk():
            if isinstance(node, Loop):
                self._learn_last_step(node)
        for value, source in zip(kernel.outputs, body.outputs, strict=True):
            self.sizes.learn_shape(value, source)

    def _learn_last_step(self, loop: Loop) -> None:
        """A loop with an early exit is taken to reach its limit, and a state to grow as much at every step."""
        sizes, limit = self.sizes, loop.limit.item
        if not loop.counted:
            bounded = limit is not None and limit != UNLIMITED and sizes.knows(limit) and sizes.number(limit) < 2**24
            sizes.learn(loop.count, None, sizes.number(limit) if limit is not None and bounded else TYPICAL_SIZE)
            if not bounded and (loop.stacks or not all(map(loop.keeps_shape, loop.carries))):
                self.unknown[f"the steps of {loop.name}"] = None
        for source, element in loop.slices:
            if (steps := source.made_by("Range")) and (first := steps.inputs[0].item) is not None:
                sizes.learn(element, None, first)
        last = maximum(loop.trips - 1, 0)
        sizes.learned[loop.step_symbol] = 0
        growing = [c for c in loop.carries if not loop.keeps_shape(c) and c.current.type != SEQUENCE]
        growing = [c for c in growing if c.current.shape is not None]
        for carry in growing:
            sizes.learn_shape(carry.current, carry.initial)
        seconds = [[sizes.resolved(size) for size in carry.next.shape] for carry in growing]
        for carry, second in zip(growing, seconds, strict=True):
            for axis, size in enumerate(second):
                sizes.learn(carry.current, axis, size)
        thirds = [[sizes.resolved(size) for size in carry.next.shape] for carry in growing]
        for carry, second, third in zip(growing, seconds, thirds, strict=True):
            for axis, (size, following) in enumerate(zip(second, third, strict=True)):
                sizes.learn(carry.current, axis, size + (following - size) * (last - 1))
                sizes.learn(carry.final, axis, size + (following - size) * last)
        sizes.learned[loop.step_symbol] = sizes.resolved(last)


def _workspace(node: Node) -> Dim:
    """A recurrent operator multiplies its whole input first, and copies what it takes backwards."""
    x, width = node.input(0), node.attrs.get("hidden_size")
    if not is_cell(node) or x.shape is None or x.dtype is None or not width:
        return 0
    direction = node.attrs.get("direction", "forward")
    columns: Dim = GATES[node.op] * width * (2 if direction == "bidirectional" else 1)
    if direction != "forward" and node.op != "RNN":
        columns += x.shape[-1] + width
    return product(x.shape[:-1]) * columns * x.dtype.itemsize
