"""A recurrence that is an LSTM, a GRU or an RNN becomes that operator, before the loop.

loop(slice x @ W) { h = Tanh(row + h @ R); stack h }   ->   RNN(x, W, R, h0)

What else the body does stays there and reads the operator's output, so stacked layers leave one after another.
ONNX Runtime's operators clamp a NaN to a number, so where one could arise, a loop over their weights runs instead.
"""

from collections.abc import Sequence

import numpy as np

from onnxloop.analysis.affine import Operand, is_float, uniform
from onnxloop.analysis.cells import Cell, match_cell
from onnxloop.analysis.masks import Mask, is_twin, masked_update, reads_only_under
from onnxloop.graph.ir import ABSENT, Node, Value, constant
from onnxloop.graph.loop import Carry, Loop
from onnxloop.graph.scalar import FLOAT32, INT32, INT64
from onnxloop.graph.symbolic import Shape, at_most, product
from onnxloop.ops.builder import Branch, Builder
from onnxloop.ops.emitter import can_reshape
from onnxloop.ops.table import UnknownError, is_pure
from onnxloop.passes.loops.known_carries import solve
from onnxloop.passes.recurrences.cell_loops import CellLoop
from onnxloop.passes.recurrences.directions import unflipped
from onnxloop.passes.rewriting import Context, unless
from onnxloop.provider.table import cudnn_refusal

_TINY = 64  # elements
_LARGEST_WEIGHT = 1e12  # no sum of products with numbers whose squares are finite overflows


def recognize_cells(loop: Loop, build: Builder, context: Context, cudnn: bool = False) -> None:
    for hidden in loop.carries:
        state = hidden.current
        if not loop.keeps_shape(hidden) or not is_float(state) or not state.shape:
            continue
        if not isinstance(state.shape[-1], int) or not state.shape[-1]:
            continue
        mask, new = masked_update(loop, hidden)
        try:
            if (cell := match_cell(loop, hidden, mask, new)) is None:
                continue
            twins = [carry for carry in loop.carries if mask and is_twin(loop, carry, hidden)]
            _require_operator(loop, cell, cudnn, context.settings.small)
            _require_private(loop, cell, twins, mask, new)
        except UnknownError as reason:
            context.declined(new.producer or loop, str(reason))
            continue
        rows, *memory = _Layer(loop, cell, mask, build).results()
        for carry, final in zip(cell.states[1:], memory, strict=True):
            carry.final.replace_with(final)
        for carry in [hidden, *twins]:
            new.replace_with(solve(loop, carry, rows, build))
        context.done(loop, f"replaced a cell by the {cell.op} operator")
        return


def _inputs(cell: Cell) -> list[Operand]:
    return [operand for operand in cell.gates[0].products if operand.path is not None]


def _require_operator(loop: Loop, cell: Cell, cudnn: bool, small: bool) -> None:
    state = cell.states[0].current
    if not loop.counted or not is_pure(loop):
        raise UnknownError("the loop may stop early or has side effects")
    if state.dtype != FLOAT32:
        raise UnknownError(f"ONNX Runtime has no {cell.op} for {state.dtype}")
    weights = [*cell.peepholes, *(part for form in cell.gates for part in (form.bias, *form.products.values()))]
    if not all((np.abs(part) < _LARGEST_WEIGHT).all() for part in weights):
        raise UnknownError("a weight is huge or not finite")
    if cudnn:
        attrs = {"activations": cell.activations, "linear_before_reset": cell.bias_under_reset is not None}
        if refusal := cudnn_refusal(cell.op, attrs, bool(np.any(cell.peepholes))):
            raise UnknownError(refusal)
    elif cell.op == "RNN" and not (small or at_most(product(state.shape), _TINY)):
        raise UnknownError("ONNX Runtime's RNN is slower than the loop unless the state is tiny")
    leading, flat = (loop.trips, *state.shape[:-1]), (loop.trips, product(state.shape[:-1]))
    shapes = [(path[-1].output if path else value).shape[:-1] for value, path in _inputs(cell)]
    if not shapes or any(shape != leading for shape in shapes):
        raise UnknownError("it has no input, or one that is broadcast over the batch")
    if not all(can_reshape((*a, 2), (*b, 2), loop.graph.opset) for a, b in ((leading, flat), (flat, leading))):
        raise UnknownError("the opset cannot reshape an empty tensor")


def _require_private(loop: Loop, cell: Cell, twins: list[Carry], mask: Mask | None, new: Value) -> None:
    """The operator gives the hidden state at each step and nothing more."""
    solved = [cell.states[0], *twins]
    known = {value for carry in solved for value in (carry.current, carry.next)}
    pending = [carry.next for carry in loop.carries if carry not in solved + cell.states]
    pending += [stack.element for stack in loop.stacks]
    hidden = {new, *(carry.current for carry in cell.states[1:])}
    while pending:
        if (value := pending.pop()) in known:
            continue
        if value in hidden:
            raise UnknownError("the loop also reads the cell state or an unmasked state at each step")
        known.add(value)
        if (node := value.producer) and node.graph is loop.body:
            masks_it = mask and reads_only_under(loop, node, new, mask)
            pending += [x for x in node.reads() if not (masks_it and x is new)]


def unless_empty(loop: Loop, states: list[Carry], run: Branch, build: Builder) -> Sequence[Value]:
    """Guards `run`: on an empty input ONNX Runtime's operators forget the initial state or abort."""
    start, *starts = (carry.initial for carry in states)
    count = loop.trips * product(size for size in start.shape if not at_most(1, size))
    if at_most(1, count):
        return run(build)
    runs = build.op("Greater", build.size(count), constant(0))
    return build.choose(runs, run, lambda inside: [inside.repeat(start, loop.trips), *starts])


class _Layer:
    def __init__(self, loop: Loop, cell: Cell, mask: Mask | None, build: Builder):
        self.loop, self.cell, self.mask, self.build = loop, cell, mask, build
        self.shape: Shape = cell.states[0].current.shape
        self.batch = product(self.shape[:-1])
        self.parts = []
        for value, path in _inputs(cell):
            for node in path or ():
                (value,) = build.like(node, [value, *node.inputs[1:]])
            self.parts.append(value)
        forwards = [] if mask else [x for part in self.parts if (x := unflipped(part, 0, build))]
        self.reverse = len(forwards) == len(self.parts)
        if self.reverse:
            self.parts = forwards

    def results(self) -> list[Value]:
        """The hidden state after each step, then the last cell state."""
        rows, *memory = unless_empty(self.loop, self.cell.states, self._run, self.build)
        return [self.build.flip(rows) if self.reverse else rows, *memory]

    def _run(self, build: Builder) -> list[Value]:
        steps, width = self.loop.trips, self.shape[-1]
        x = build.concat(self.parts, -1)
        x = build.reshape(x, (steps, self.batch, x.shape[-1]))
        starts = [build.unsqueeze(build.reshape(c.initial, (self.batch, width)), [0]) for c in self.cell.states]
        active = None
        if self.mask:
            active = build.reshape(self.mask.flags, (steps, self.batch, 1))
            active = active if self.mask.sense else build.op("Not", active)
        node, results = self._packed(build, x, starts, active) if active else self._operator(build, x, starts, ABSENT)
        watched = [x, *(start for start, c in zip(starts, self.cell.states, strict=True) if uniform(c.initial) != 0)]
        watched += results if "Relu" in self.cell.activations else []  # the others keep a state bounded

        def exactly(inside: Builder) -> list[Value]:
            by_products = not self.cell.states[0].next.made_by("Where")
            rows, _, *memory = CellLoop(node, 0, inside).run(x, active, by_products)
            return [rows, *(inside.unsqueeze(last, [0]) for last in memory)]

        rows, *memory = unless(_any_huge(watched, build), exactly, results, build)
        return [build.reshape(rows, (steps, *self.shape)), *(build.reshape(last, self.shape) for last in memory)]

    def _packed(self, build: Builder, x: Value, starts: list[Value], flags: Value) -> tuple[Node, list[Value]]:
        """Move each sequence's active steps to its front, which makes any mask trailing padding, and back again."""
        steps, one = self.loop.trips, constant(1)
        taken = build.op("CumSum", build.cast(flags, INT64), constant(0))
        behind = build.op("Add", taken, build.align_rank(build.range(steps - 1, -1, steps), 3))
        place = build.op("Where", flags, build.op("Sub", taken, one), behind)
        entries = build.expand(build.align_rank(build.range(0, 1, self.batch), 2), (steps, self.batch, 1))
        lengths = build.op("Gather", taken, constant([-1]))
        idle = build.op("Less", lengths, one)  # the operator would forget such a sequence's initial state
        lengths = build.cast(build.squeeze(build.op("Where", idle, one, lengths), [0, 2]), INT32)
        packed = build.op("ScatterND", x, build.concat([place, entries], 2), x)
        node, (rows, *memory) = self._operator(build, packed, starts, lengths)
        rows = build.op("GatherND", build.concat([starts[0], rows], 0), build.concat([taken, entries], 2))
        return node, [rows, *(build.op("Where", idle, starts[1], last) for last in memory)]

    def _operator(self, build: Builder, x: Value, starts: list[Value], lengths: Value) -> tuple[Node, list[Value]]:
        cell, width = self.cell, len(self.cell.gates[0].bias)

        def weights(operands: list[Operand]) -> Value:
            blocks = [[form.products[operand].T for operand in operands] for form in cell.gates]
            return constant(np.block(blocks)[None], FLOAT32)

        biases = [form.bias for form in cell.gates] + [np.zeros(width)] * len(cell.gates)
        attrs: dict = {"hidden_size": width, "activations": cell.activations}
        if self.reverse:
            attrs["direction"] = "reverse"
        if cell.bias_under_reset is not None:
            biases[-1], attrs["linear_before_reset"] = cell.bias_under_reset, 1
        inputs = [x, weights(_inputs(cell)), weights([Operand(cell.states[0].current)])]
        inputs += [constant([np.concatenate(biases)], FLOAT32), lengths, *starts]
        if np.any(cell.peepholes):
            inputs.append(constant([np.concatenate(cell.peepholes)], FLOAT32))
        rows, _, *memory = build.node(cell.op, inputs, 1 + len(starts), **attrs)
        assert rows.producer
        return rows.producer, [build.squeeze(rows, [1]), *memory]


def _any_huge(values: list[Value], build: Builder) -> Value:
    """Whether an element is NaN, or so large that a sum of products might be."""
    squares = [build.reduce("ReduceSumSquare", value, range(value.rank)) for value in values]
    return build.op("Not", build.op("Less", build.op("Sum", *squares), constant(np.inf, FLOAT32)))
