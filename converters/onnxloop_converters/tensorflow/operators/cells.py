"""The block cells, spelled out: the passes find the LSTM or GRU in them, as in any other loop."""

import functools

from onnxloop.graph.ir import Value
from onnxloop.graph.symbolic import maximum, minimum
from onnxloop.ops.builder import Builder
from onnxloop_converters.tensorflow.operators.table import TABLE, Attrs, register
from onnxloop_converters.toolkit.control import scan
from onnxloop_converters.toolkit.formulas import Term
from onnxloop_converters.toolkit.tensors import dim_of, shape_of, with_shape


def _gates(build: Builder, operands: list[Value], weights: Value, bias: Value, count: int) -> list[Term]:
    total = build.op("Add", build.op("MatMul", build.concat(operands, 1), weights), bias)
    return [Term(build, gate) for gate in build.node("Split", [total], count, axis=1, num_outputs=count)]


def _lstm_step(order: str, build: Builder, attrs: Attrs, x: Value, c: Value, h: Value, *weights: Value) -> list[Value]:
    """`order` names the gates: input, cell, forget and output."""
    matrix, *peepholes, bias = weights
    gates, before = dict(zip(order, _gates(build, [x, h], matrix, bias, 4), strict=True)), Term(build, c)
    seen = dict(zip("ifo", peepholes, strict=True)) if attrs.get("use_peephole") else {}

    def gate(name: str, state: Term) -> Term:
        return (gates[name] + state * Term(build, seen[name]) if seen else gates[name])("Sigmoid")

    gates["f"] += attrs["forget_bias"]
    admit, forget, candidate = gate("i", before), gate("f", before), gates["c"]("Tanh")
    state = candidate * admit + before * forget
    if (limit := attrs["cell_clip"]) > 0:
        state = state("Clip", -limit, limit)
    emit, squashed = gate("o", state), state("Tanh")
    return [term.value for term in (admit, state, forget, emit, candidate, squashed, squashed * emit)]


_FIRST_VERSION, _SECOND_VERSION = {"forget_bias": 1.0, "cell_clip": 3.0}, {"forget_bias": 0.0, "cell_clip": 0.0}


@register("LSTMBlockCell")
def _lstm_cell(build: Builder, attrs: Attrs, *operands: Value) -> list[Value]:
    return _lstm_step("icfo", build, _FIRST_VERSION | attrs, *operands)


def _block_lstm(order: str, defaults: Attrs, build: Builder, attrs: Attrs, *operands: Value) -> list[Value]:
    """All results are zero from step `longest` on."""
    longest, x, c, h, *weights = operands

    def step(inside: Builder, states: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        results = _lstm_step(order, inside, defaults | attrs, *rows, *states, *weights)
        return [results[1], results[6]], results

    length, batch, _ = shape_of(x)
    steps, width = minimum(maximum(dim_of(build, longest), 0), length), shape_of(weights[1])[0]
    starts = [with_shape(build, state, (batch, width)) for state in (c, h)]
    _, stacks = scan(build, starts, [x if steps == length else build.slice(x, 0, 0, steps)], step)
    if steps == length:
        return stacks
    rest = build.full((length - steps, batch, width), 0, x.dtype)
    return [build.concat([stack, rest], 0) for stack in stacks]


TABLE["BlockLSTM"] = functools.partial(_block_lstm, "icfo", _FIRST_VERSION)
TABLE["BlockLSTMV2"] = functools.partial(_block_lstm, "ifco", _SECOND_VERSION)


@register("GRUBlockCell")
def _gru_cell(build: Builder, _: Attrs, x: Value, h: Value, *weights: Value) -> list[Value]:
    gate_matrix, matrix, gate_bias, bias = weights
    reset, update = (gate("Sigmoid") for gate in _gates(build, [x, h], gate_matrix, gate_bias, 2))
    before = Term(build, h)
    candidate = _gates(build, [x, (before * reset).value], matrix, bias, 1)[0]("Tanh")
    return [term.value for term in (reset, update, candidate, update * before + (1 - update) * candidate)]
