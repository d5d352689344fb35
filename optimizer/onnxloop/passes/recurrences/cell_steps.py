"""A recurrent operator that a loop calls on one step at a time runs once, on all of them.

loop(slice x) { h, c = LSTM(row, W, R, h, c) }   ->   LSTM(x, W, R, h0, c0)
"""

from onnxloop.analysis.views import changes_ones
from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Carry, Loop
from onnxloop.graph.order import ancestors
from onnxloop.ops.builder import Builder
from onnxloop.ops.recurrent import is_cell
from onnxloop.ops.table import UnknownError, is_pure
from onnxloop.passes.loops.known_carries import solve
from onnxloop.passes.recurrences.cells import unless_empty
from onnxloop.passes.rewriting import Context

_FIRST_STATE = 5  # among the operator's inputs


def lift_cell_steps(loop: Loop, build: Builder, context: Context) -> None:
    for node in loop.body.live_nodes():
        if not is_cell(node):
            continue
        try:
            source, states = _source(loop, node), _states(loop, node)
        except UnknownError as reason:
            context.declined(node, str(reason))
            continue
        _lift(loop, node, source, states, build)
        context.done(loop, f"ran the {node.op} operator once for all steps")
        return


def _source(loop: Loop, node: Node) -> Value:
    x, weights = node.inputs[0], node.inputs[1:_FIRST_STATE] + node.inputs[_FIRST_STATE + 2 :]
    source = next((part.source for part in loop.slices if part.element is x), None)
    if not source or not x.shape or x.shape[0] != 1 or any(map(loop.body.defines, weights)) or not is_pure(loop):
        raise UnknownError("it does not take one row of an input a step, with the same weights")
    if node.input(4) or node.attrs.get("layout") or node.attrs.get("direction", "forward") != "forward":
        raise UnknownError("it has lengths, another layout or another direction")
    return source


def _plain(value: Value) -> Value:
    """The value before axes of size 1 were added or dropped."""
    while value.producer and changes_ones(value.producer):
        value = value.producer.inputs[0]
    return value


def _states(loop: Loop, node: Node) -> list[Carry]:
    states = []
    for number, results in enumerate([node.outputs[:2], node.outputs[2:]][: 1 + (node.op == "LSTM")]):
        given = _plain(node.input(_FIRST_STATE + number))
        states += [c for c in loop.carries if c.current is given and _plain(c.next) in results and loop.keeps_shape(c)]
        if len(states) <= number or any(value.shape is None for value in results if value):
            raise UnknownError("the loop does not simply carry its states")
    others = [c.next for c in loop.carries if c not in states] + [stack.element for stack in loop.stacks]
    read = ancestors(loop.body, others)
    for memory in states[1:]:
        readers = [user for value in read if _plain(value) is memory.current for user in value.users]
        aside = any(user is not node and not (isinstance(user, Node) and changes_ones(user)) for user in readers)
        if aside or node.outputs[2] in read:
            raise UnknownError("the loop also reads the cell state at each step")
    return states


def _lift(loop: Loop, node: Node, source: Value, states: list[Carry], build: Builder) -> None:
    shape = node.inputs[_FIRST_STATE].shape

    def run(inside: Builder) -> list[Value]:
        inputs = [inside.squeeze(source, [1]), *node.inputs[1:]]
        inputs[_FIRST_STATE : _FIRST_STATE + len(states)] = (inside.reshape(c.initial, shape) for c in states)
        rows, _, *memory = inside.node(node.op, inputs, 1 + len(states), **node.attrs)
        rows = inside.reshape(rows, (loop.trips, *states[0].current.shape))
        return [rows, *(inside.reshape(last, states[1].current.shape) for last in memory)]

    rows, *memory = unless_empty(loop, states, run, build)
    for last in memory:
        states[1].final.replace_with(last)
    row = solve(loop, states[0], rows, build)
    for value in filter(None, node.outputs[:2]):
        value.replace_with(Builder(loop.body).reshape(row, value.shape))
