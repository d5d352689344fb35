"""Steps that an exporter unrolled become a loop again; irregular first and last steps stay outside.

h1 = f(h0, x[0]); h2 = f(h1, x[1]); ...   ->   loop { h = f(h, x[step]); stack h }
loop(12) { h = f(f(f(h))) }               ->   loop(12) { loop(3) { h = f(h) } }, which `nests` makes one loop
"""

from dataclasses import replace

import numpy as np

from onnxloop.analysis.affine import piece
from onnxloop.analysis.machine import RUNTIME
from onnxloop.analysis.periods import Periods, Run, demand_order
from onnxloop.graph.ir import CONTENT_LIMIT, Graph, Node, Value, constant
from onnxloop.graph.loop import Loop
from onnxloop.graph.scalar import INT32, INT64
from onnxloop.graph.symbolic import estimate, substitute
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer, infer_graph
from onnxloop.ops.table import UnknownError, operator_of
from onnxloop.passes.cleanup.float16 import has_float16_arithmetic, widen
from onnxloop.passes.loops.rows import stacked
from onnxloop.passes.rewriting import Context, after, size_of

_FEWEST_STEPS = 4
_FEWEST_FAST_STEPS = 8  # with fewer, entering the loop costs more than it can save
_SCATTERS = ("ScatterElements", "ScatterND")
_MOST_TAPS, _TAP_NODES = 8, 3


def reroll(graph: Graph, context: Context, always: bool = False, ragged: bool = False) -> None:
    """With `always`, also where ONNX Runtime would run the unrolled steps faster.

    With `ragged`, also steps that fill a tensor row by row from a growing part of it, as a triangular solve does.
    """
    if context.settings.unroll:
        return
    if graph.parent is None and not context.facts_are_fresh:
        infer_graph(graph)
    nodes = graph.live_nodes()
    for node in nodes:
        for body in node.bodies:
            reroll(body, context, always, ragged)
    in_loop = isinstance(graph.parent, Loop)
    runs = _runs(nodes, in_loop)
    if 2 * _covered(runs) < len(nodes) and not in_loop:
        other = demand_order(graph)
        if _covered(more := _runs(other, in_loop)) > _covered(runs):
            nodes, runs = other, more
    if ragged and not in_loop and not any(_writes(nodes, run) for run in runs):
        in_order = graph.live_nodes()
        if sum(node.op in _SCATTERS for node in in_order) >= _FEWEST_FAST_STEPS:
            filling = [run for run in Periods(in_order, _FEWEST_FAST_STEPS, ragged).runs() if _writes(in_order, run)]
            nodes, runs = (in_order, filling) if _covered(filling) > _covered(runs) else (nodes, runs)
    if not runs:
        return
    if graph.parent is None and has_float16_arithmetic(graph, context):  # a carry would round it
        widen(graph, context)
        return
    graph.nodes, done = [], 0
    build = Builder(graph)
    for run in runs:
        for node in nodes[done : run.start]:
            graph.append(node)
        done = run.start
        try:
            done = _roll_if_worthwhile(nodes, run, always or context.settings.small, build, context).end
        except UnknownError as reason:
            context.declined(nodes[run.start], str(reason))
    graph.nodes += nodes[done:]


def _runs(nodes: list[Node], in_loop: bool) -> list[Run]:
    def computes(run: Run) -> bool:
        step = nodes[run.start : run.start + run.period]
        return any(not operator_of(node).moves_data_only and node.output.dims is None for node in step)

    runs = Periods(nodes, 2 if in_loop else _FEWEST_STEPS).runs()
    return [run for run in runs if computes(run) and (run.steps >= _FEWEST_STEPS or _covered([run]) == len(nodes))]


def _writes(nodes: list[Node], run: Run) -> bool:
    return any(node.op in _SCATTERS for node in nodes[run.start : run.start + run.period])


def _covered(runs: list[Run]) -> int:
    return sum(run.end - run.start for run in runs)


def _roll_if_worthwhile(nodes: list[Node], run: Run, always: bool, build: Builder, context: Context) -> Run:
    holder = build.graph.parent
    if isinstance(holder, Loop) and (_covered([run]) < len(nodes) or holder.slices or holder.stacks):
        raise UnknownError("the repeated steps are only a part of what the loop does")
    if isinstance(holder, Loop) and _reads_rows(nodes, run):
        raise UnknownError("the repeated steps differ in what they read, so the two loops could not become one")
    if run.steps <= _MOST_TAPS and run.period <= _TAP_NODES and _cuts_ranges(nodes, run):
        raise UnknownError("the steps are the taps of a short filter, which fuse better than a loop")
    if not holder and run.steps < _FEWEST_FAST_STEPS and run.period == 1 and _covered([run]) < len(nodes) / 2:
        raise UnknownError("so short a repeat of one operator is no loop")
    if not always:
        if _only_cuts_ranges(nodes, run):
            raise UnknownError("the steps are independent and read ranges, which cannot be batched")
        cost = sum(map(_cost, nodes[run.start : run.start + run.period]))
        together = 1 if _reads_rows(nodes, run) else int(np.ceil(RUNTIME.step_operators / cost))
        run = _coarser(run, together)
        if run.steps < (2 if holder and together == 1 else _FEWEST_FAST_STEPS):
            raise UnknownError("so few or so small steps run faster unrolled")
    loop = _Roller(nodes, run, build).roll()
    context.done(loop, f"re-rolled {run.steps} steps of {run.period} operators")
    return run


def _cost(node: Node) -> float:
    return 1 + size_of(node.output) * estimate(operator_of(node).work(node)) / RUNTIME.operator_elements


def _only_cuts_ranges(nodes: list[Node], run: Run) -> bool:
    """As the heads of an attention layer do; a loop over them would only add to their cost."""
    return not any(run.delay(slot, wire) for (slot, _), wire in run.wires.items()) and _cuts_ranges(nodes, run)


def _cuts_ranges(nodes: list[Node], run: Run) -> bool:
    pairs = zip(nodes[run.start : run.start + run.period], nodes[run.end - run.period : run.end], strict=True)
    moving = [a.output for a, b in pairs if a.op == "Slice" and a.inputs[1] is not b.inputs[1]]
    return any(not (cut := piece(value)) or value.shape[cut[1]] != 1 for value in moving)


def _reads_rows(nodes: list[Node], run: Run) -> bool:
    """Whether steps read different inputs, so that a loop can slice them and batch the work on them."""
    first, last = nodes[run.start : run.start + run.period], nodes[run.end - run.period : run.end]
    return any(
        value is not last[slot].inputs[position] and (slot, position) not in run.wires
        for slot, node in enumerate(first)
        for position, value in enumerate(node.inputs)
    )


def _coarser(run: Run, together: int) -> Run:
    """Several steps as one."""
    wires = {
        (slot + k * run.period, position): wire for k in range(together) for (slot, position), wire in run.wires.items()
    }
    return replace(run, period=run.period * together, steps=run.steps // together, wires=wires)


class _Roller:
    def __init__(self, nodes: list[Node], run: Run, build: Builder):
        self.run, self.build = run, build
        self.steps = [nodes[at : at + run.period] for at in range(run.start, run.end, run.period)]
        self.loop = Loop(constant(run.steps), Graph(build.opset), f"rerolled_{nodes[run.start].output.name}")
        self.loop.graph = build.graph
        self.inside = Builder(self.loop.body)
        self.copies: list[list[Value]] = []
        self.carried: dict[tuple[int, int, tuple[Value, ...]], Value] = {}

    def roll(self) -> Loop:
        loop = self.loop
        infer(loop)
        placed = len(self.build.graph.nodes)
        try:
            self._fill()
        except UnknownError:
            for draft in [loop, *self.build.graph.nodes[placed:]]:
                draft.remove()
            raise
        self._hand_over()
        return loop

    def _fill(self) -> None:
        loop = self.loop
        for slot, node in enumerate(self.steps[0]):
            inputs = [self._input(slot, position) for position in range(len(node.inputs))]
            self.copies.append(self.inside.like(node, inputs))
        for (slot, output, starts), current in self.carried.items():
            loop.set_next(current, self.carried.get((slot, output, starts[:-1])) or self.copies[slot][output])
        infer(loop)
        if not all(map(loop.keeps_shape, loop.carries)) or not all(map(self._has_its_shapes, range(self.run.period))):
            raise UnknownError("a loop could not prove the shapes of its step")

    def _has_its_shapes(self, slot: int) -> bool:
        """A shape may follow the step's number, unless something after the steps reads the value."""
        inside = {node for step in self.steps for node in step} if self._is_ragged(slot) else set()
        for output, copy in enumerate(self.copies[slot]):
            for number, step in enumerate(self.steps if inside else self.steps[:1]):
                value, at = step[slot].outputs[output], {self.loop.step_symbol: number}
                if value.shape != (copy.shape and tuple(substitute(size, at) for size in copy.shape)):
                    return False
                if value.shape != copy.shape and not inside.issuperset(value.users):
                    return False
        return True

    def _is_ragged(self, slot: int) -> bool:
        shapes = [
            [value.shape for value in values] for values in (self.copies[slot], *(s[slot].outputs for s in self.steps))
        ]
        return any(other != shapes[0] for other in shapes)

    def _input(self, slot: int, position: int) -> Value:
        values = [step[slot].inputs[position] for step in self.steps]
        if wire := self.run.wires.get((slot, position)):
            source, delay = (slot - wire[0]) % self.run.period, self.run.delay(slot, wire)
            return self._carry(source, wire[1], tuple(values[:delay][::-1])) if delay else self.copies[source][wire[1]]
        if all(value is values[0] for value in values):
            return values[0]
        if any(value.shape != values[0].shape for value in values):
            raise UnknownError("the steps read inputs of different shapes")
        if values[0].dtype in (INT32, INT64) and all(value.array is not None for value in values):
            table = np.array([value.array for value in values])
            if table[0].size > CONTENT_LIMIT and all((row == row.flat[0]).all() for row in table):
                table = table.reshape(len(table), -1)[:, 0]  # one position, repeated: as a number it stays known
            strides = np.diff(table, axis=0)
            if (strides == strides[0]).all():  # as a position, so that `slices` finds the rows that it selects
                step = self.inside.cast(self.loop.index, table.dtype)
                moved = self.inside.op("Mul", step, constant(strides[0], table.dtype))
                position = self.inside.op("Add", moved, constant(table[0], table.dtype))
                return position if position.shape == values[0].shape else self.inside.expand(position, values[0].shape)
        return self.loop.add_slice(stacked(values, self.build))

    def _carry(self, slot: int, output: int, starts: tuple[Value, ...]) -> Value:
        """The output of as many steps ago as there are `starts`, which stand in for it at first, latest first."""
        if (key := (slot, output, starts)) not in self.carried:
            if len(starts) > 1:
                self._carry(slot, output, starts[:-1])
            current = self.carried[key] = self.loop.add_carry(starts[-1]).current
            current.dtype, current.shape = starts[-1].dtype, starts[-1].shape
        return self.carried[key]

    def _hand_over(self) -> None:
        """Remove the steps, and give the loop's results to what read them."""
        loop, build = self.loop, self.build
        for step in self.steps:
            for node in step:
                node.remove()
        rows: list[tuple[Value, Value, int]] = []
        for slot, copies in enumerate(self.copies):
            for output, copy in enumerate(copies):
                values = [step[slot].outputs[output] for step in self.steps]
                if any(value.users for value in values[:-1]):
                    rows += [(value, loop.add_stack(copy), at) for at, value in enumerate(values) if value.users]
                elif values[-1].users:
                    values[-1].replace_with(self._last(copy))
        after(loop, build)
        taken = {value: build.op("Gather", stack, constant(at)) for value, stack, at in rows}
        for user in dict.fromkeys(user for value in taken for user in value.users):  # once: a Concat reads them all
            if isinstance(user, Node):
                user.set_inputs(taken.get(value, value) for value in user.inputs)
            else:
                user.set_outputs(taken.get(value, value) for value in user.outputs)

    def _last(self, value: Value) -> Value:
        if not any(carry.next is value for carry in self.loop.carries):
            unread = self.build.full(value.shape, 0, value.dtype)
            self.loop.set_next(self.loop.add_carry(unread).current, value)
        return next(carry.final for carry in self.loop.carries if carry.next is value)
