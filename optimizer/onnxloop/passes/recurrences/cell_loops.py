"""An LSTM, GRU or RNN operator written out as a loop over the same weights."""

from collections.abc import Callable
from functools import partial

from onnxloop.graph.ir import Graph, Node, Value, constant
from onnxloop.graph.loop import Loop
from onnxloop.graph.scalar import FLOAT32, INT64
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer
from onnxloop.ops.recurrent import FIRST_STATE, GATES, LENGTHS, PEEPHOLES, activations_of
from onnxloop.passes.rewriting import after


def replace_by_loops(node: Node, build: Builder) -> None:
    """One loop for each direction of an LSTM, GRU or RNN. Raises UnknownError, before any change, where none fits."""
    sides = [CellLoop(node, side, build).as_operator() for side in range(len(activations_of(node)))]
    axes = [1, 0, 0]  # of the direction, in Y, Y_h and Y_c
    for value, axis, parts in zip(node.outputs, axes, zip(*sides, strict=True), strict=False):
        if value:
            value.replace_with(build.concat([build.unsqueeze(part, [axis]) for part in parts], axis))
    node.remove()


class CellLoop:
    """One direction."""

    def __init__(self, node: Node, side: int, build: Builder) -> None:
        self.node, self.side, self.build = node, side, build
        self.steps, self.batch, _ = node.inputs[0].shape
        self.width = node.attrs["hidden_size"]
        self.gates = GATES[node.op]
        self.reverse = side == 1 or node.attrs.get("direction") == "reverse"
        self.loop = Loop(build.size(self.steps), Graph(build.opset), f"{node.name or node.output.name}_{side}")
        self.loop.graph = build.graph
        self.inside = Builder(self.loop.body)

    def as_operator(self) -> list[Value]:
        """The operator's outputs, which are zeros past a sequence's length and after no step."""
        build, zero, live = self.build, constant(0, FLOAT32), None
        lengths = build.size(self.steps)
        if given := self.node.input(LENGTHS):
            lengths = build.align_rank(build.cast(given, INT64), 2)
            live = build.op("Less", build.align_rank(build.range(0, 1, self.steps), 3), lengths)
        rows, *finals = self.run(self.node.inputs[0], live)
        ran = build.op("Greater", lengths, constant(0))
        rows = build.op("Where", live, rows, zero) if live else rows
        return [rows, *(build.op("Where", ran, final, zero) for final in finals)]

    def run(self, x: Value, live: Value | None, by_products: bool = False) -> list[Value]:
        """The hidden state after each step, then each last state. States only advance where `live` is set."""
        node, build, loop, op = self.node, self.build, self.loop, self.inside.op
        products = build.op("MatMul", x, build.transpose(self._own(1), (1, 0)))
        bias, self.recurrent_bias = build.split(self._own(3, 2 * self.gates), [self.gates * self.width] * 2, 0)
        row = loop.add_slice(self._in_order(build.op("Add", products, bias)))
        flags = live and loop.add_slice(self._in_order(build.cast(live, FLOAT32) if by_products else live))
        for position in range(FIRST_STATE, FIRST_STATE + 1 + (node.op == "LSTM")):
            loop.add_carry(build.expand(self._own(position), (self.batch, self.width)))
        infer(loop)
        states = [carry.current for carry in loop.carries]
        functions = [partial(op, name, **attrs) for name, attrs in activations_of(node)[self.side]]
        step: dict[str, Callable[..., list[Value]]] = {"LSTM": self._lstm, "GRU": self._gru, "RNN": self._rnn}
        for state, update in zip(states, step[node.op](row, *states, *functions), strict=True):
            if flags and by_products:
                kept = op("Mul", op("Sub", constant(1, FLOAT32), flags), state)
                loop.set_next(state, op("Add", op("Mul", flags, update), kept))
            else:
                loop.set_next(state, op("Where", flags, update, state) if flags else update)
        rows = loop.add_stack(loop.carries[0].next)
        after(loop, build)
        return [self._in_order(rows), *(carry.final for carry in loop.carries)]

    def _own(self, position: int, blocks: int = 1) -> Value:
        """This direction's part of an input, or `blocks` times the hidden size in zeros."""
        if value := self.node.input(position):
            return self.build.op("Gather", value, constant(self.side))
        return constant([0] * blocks * self.width, FLOAT32)

    def _in_order(self, rows: Value) -> Value:
        return self.build.flip(rows) if self.reverse else rows

    def _recurrent(self, state: Value, first: int, end: int) -> Value:
        """What `state` adds to the gates from `first` to before `end`."""
        weights, bias = (
            self.build.slice(x, 0, first * self.width, end * self.width) for x in (self._own(2), self.recurrent_bias)
        )
        return self.inside.op("Gemm", state, self.build.transpose(weights, (1, 0)), bias)

    def _blocks(self, x: Value, *counts: int) -> list[Value]:
        return self.inside.split(x, [count * self.width for count in counts], 1)

    def _rnn(self, row: Value, h: Value, f: Callable[[Value], Value]) -> list[Value]:
        return [f(self.inside.op("Add", row, self._recurrent(h, 0, 1)))]

    def _gru(self, row: Value, h: Value, f: Callable[[Value], Value], g: Callable[[Value], Value]) -> list[Value]:
        op = self.inside.op
        gates, new = self._blocks(row, 2, 1)
        keep, reset = self._blocks(f(op("Add", gates, self._recurrent(h, 0, 2))), 1, 1)
        if self.node.attrs.get("linear_before_reset"):
            new = g(op("Add", new, op("Mul", reset, self._recurrent(h, 2, 3))))
        else:
            new = g(op("Add", new, self._recurrent(op("Mul", reset, h), 2, 3)))
        return [op("Add", op("Mul", op("Sub", constant(1, FLOAT32), keep), new), op("Mul", keep, h))]

    def _lstm(self, row: Value, h: Value, c: Value, *functions: Callable[[Value], Value]) -> list[Value]:
        op, (f, g, squash) = self.inside.op, functions
        blocks = self._blocks(op("Add", row, self._recurrent(h, 0, 4)), 1, 1, 1, 1)  # input, output, forget, new
        peepholes = self.node.input(PEEPHOLES) and self.build.split(self._own(PEEPHOLES), [self.width] * 3, 0)

        def gate(index: int, cell: Value) -> Value:
            return f(op("Add", blocks[index], op("Mul", peepholes[index], cell)) if peepholes else blocks[index])

        c = op("Add", op("Mul", gate(2, c), c), op("Mul", gate(0, c), g(blocks[3])))
        return [op("Mul", gate(1, c), squash(c)), c]
