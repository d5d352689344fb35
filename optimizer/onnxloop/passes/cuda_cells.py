"""A recurrent operator that cuDNN does not take would run on the CPU. As a loop, it stays on the device.

RNN(x, W, R, h0; Relu)   ->   loop(slice x @ W) { h = Relu(row + h @ R); stack h }
"""

from collections.abc import Callable
from functools import partial

from onnxloop.graph.ir import Graph, Node, Value, constant
from onnxloop.graph.loop import Loop
from onnxloop.graph.scalar import FLOAT32, INT64
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer
from onnxloop.ops.recurrent import FIRST_STATE, GATES, LENGTHS, PEEPHOLES, Activation, activations_of, is_cell
from onnxloop.ops.table import UnknownError
from onnxloop.passes.rewriting import Context, after
from onnxloop.provider.table import cudnn_refusal


def expand_cell(node: Node, build: Builder, context: Context) -> None:
    if not context.settings.for_cuda_provider or not is_cell(node):
        return
    if len(node.inputs) > PEEPHOLES and not node.inputs[PEEPHOLES]:  # the provider only counts the inputs
        node.set_inputs(node.inputs[:PEEPHOLES])
        context.done(node, "dropped an empty input that hid an LSTM from cuDNN")
    if not (refusal := cudnn_refusal(node.op, node.attrs, len(node.inputs) > PEEPHOLES)):
        return
    try:
        replace_by_loops(node, build)
    except UnknownError as reason:
        context.declined(node, f"{refusal}, so it runs on the CPU: {reason}")
        return
    context.done(node, f"made a loop of {node}, since {refusal}")


def replace_by_loops(node: Node, build: Builder) -> None:
    """One loop for each direction of an LSTM, GRU or RNN. Raises UnknownError, before any change, where none fits."""
    sides = [_Direction(node, side, build).results(chosen) for side, chosen in enumerate(activations_of(node))]
    axes = [1, 0, 0]  # of the direction, in Y, Y_h and Y_c
    for value, axis, parts in zip(node.outputs, axes, zip(*sides, strict=True), strict=False):
        if value:
            value.replace_with(build.concat([build.unsqueeze(part, [axis]) for part in parts], axis))
    node.remove()


class _Direction:
    def __init__(self, node: Node, side: int, build: Builder) -> None:
        self.node, self.side, self.build = node, side, build
        self.steps, self.batch, _ = node.inputs[0].shape
        self.width = node.attrs["hidden_size"]
        self.gates = GATES[node.op]
        self.reverse = side == 1 or node.attrs.get("direction") == "reverse"
        self.loop = Loop(build.size(self.steps), Graph(build.opset), f"{node.name or node.output.name}_{side}")
        self.loop.graph = build.graph
        self.inside = Builder(self.loop.body)

    def results(self, activations: list[Activation]) -> list[Value]:
        """The hidden state at each step, then each last state."""
        node, build, loop, zero = self.node, self.build, self.loop, constant(0, FLOAT32)
        products = build.op("MatMul", node.inputs[0], build.transpose(self._own(1), (1, 0)))
        bias, self.recurrent_bias = build.split(self._own(3, 2 * self.gates), [self.gates * self.width] * 2, 0)
        row = loop.add_slice(self._in_order(build.op("Add", products, bias)))
        lengths = build.size(self.steps)
        if masked := node.input(LENGTHS):
            lengths = build.padded(build.cast(masked, INT64), 2)
            live = loop.add_slice(
                self._in_order(build.op("Less", build.padded(build.range(0, 1, self.steps), 3), lengths))
            )
        for position in range(FIRST_STATE, FIRST_STATE + 1 + (node.op == "LSTM")):
            loop.add_carry(build.expand(self._own(position), (self.batch, self.width)))
        infer(loop)
        states = [carry.current for carry in loop.carries]
        functions = [partial(self.inside.op, op, **attrs) for op, attrs in activations]
        step: dict[str, Callable[..., list[Value]]] = {"LSTM": self._lstm, "GRU": self._gru, "RNN": self._rnn}
        updates = step[node.op](row, *states, *functions)
        for state, update in zip(states, updates, strict=True):
            loop.set_next(state, self.inside.op("Where", live, update, state) if masked else update)
        rows = loop.add_stack(self.inside.op("Where", live, updates[0], zero) if masked else updates[0])
        after(loop, build)
        ran = build.op("Greater", lengths, constant(0))  # after no step, ONNX Runtime gives zeros
        return [self._in_order(rows), *(build.op("Where", ran, carry.final, zero) for carry in loop.carries)]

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
