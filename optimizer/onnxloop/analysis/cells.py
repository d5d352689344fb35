"""Finds LSTM, GRU and RNN cells in a loop's body by what they compute, whatever the nodes and their order."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from onnxloop.analysis.affine import Form, Forms, Operand, columns, uniform
from onnxloop.analysis.masks import Mask, masked_update
from onnxloop.graph.ir import Value
from onnxloop.graph.loop import Carry, Loop
from onnxloop.ops.table import UnknownError

Polynomial = dict[frozenset[Value], float]
_MOST_DEPTH = 4  # of the sums and products in a state's update
_SLOPE, _MIDDLE = 0.2, 0.5  # of HardSigmoid without attributes


class Gate(NamedTuple):
    activation: str
    form: Form

    def complement(self) -> Gate:
        """One minus the gate."""
        if self.activation not in ("Sigmoid", "HardSigmoid"):
            raise UnknownError(f"it needs one minus a {self.activation}")
        return Gate(self.activation, self.form * -1)


@dataclass
class Cell:
    op: str
    gates: list[Form]  # in the operator's order; only products of the hidden state and of inputs
    activations: list[str]
    states: list[Carry]  # the hidden state, then an LSTM's cell state
    peepholes: list[np.ndarray] = field(default_factory=list)
    bias_under_reset: np.ndarray | None = None  # of a GRU that resets after the product


def match_cell(loop: Loop, hidden: Carry, mask: Mask | None, new: Value) -> Cell | None:
    """The cell that updates `hidden` to `new`. Raises UnknownError for a near miss."""
    terms = _expand(loop, new)
    cell = _lstm(loop, hidden, mask, terms) or _gru(loop, hidden, terms) or _rnn(loop, hidden, new)
    state = Operand(hidden.current)
    if cell is None or not any(state in form.products for form in cell.gates):
        return None
    for form in cell.gates:
        if form.scaled or any(operand.path is None and operand != state for operand in form.products):
            raise UnknownError("a gate reads more than the state and the inputs, each times constant weights")
        if form.products.keys() != cell.gates[0].products.keys():  # a weight of 0 would turn inf into NaN
            raise UnknownError("the gates read different inputs")
    return cell


def _expand(loop: Loop, value: Value, depth: int = 0) -> Polynomial:
    """`value` as a sum of products of distinct factors."""
    if (number := uniform(value)) is not None:
        return {frozenset(): number}
    node = value.made_by("Add", "Sub", "Mul", "Neg")
    if node is None or node.graph is not loop.body or depth > _MOST_DEPTH:
        return {frozenset([value]): 1}
    *first, last = (_expand(loop, x, depth + 1).items() for x in node.inputs)
    if node.op == "Mul":
        pairs = list(itertools.product(first[0], last))
        if any(a & b for (a, _), (b, _) in pairs):
            return {frozenset([value]): 1}
        terms = [(a | b, x * y) for (a, x), (b, y) in pairs]
    else:
        terms = [*itertools.chain(*first), *((factors, c if node.op == "Add" else -c) for factors, c in last)]
    total: Polynomial = {}
    for factors, coefficient in terms:
        total[factors] = total.get(factors, 0) + coefficient
    return {factors: coefficient for factors, coefficient in total.items() if coefficient}


def _activation(value: Value) -> tuple[str, Value, float, float] | None:
    """The name, the argument, and the scale and offset to apply to the argument first."""
    if node := value.made_by("Sigmoid", "Tanh", "Relu"):
        return node.op, node.inputs[0], 1, 0
    if node := value.made_by("HardSigmoid"):
        slope, middle = node.attrs.get("alpha", _SLOPE), node.attrs.get("beta", _MIDDLE)
    elif (node := value.made_by("Clip")) and [uniform(node.input(1)), uniform(node.input(2))] == [0, 1]:
        slope, middle = 1, 0
    else:
        return None
    return "HardSigmoid", node.inputs[0], slope / _SLOPE, (middle - _MIDDLE) / _SLOPE


def _gate(forms: Forms, value: Value, like: Value) -> Gate | None:
    source, window = columns(value) or (value, slice(None))
    found = _activation(source)
    if not found or source.graph is not forms.body or value.shape != like.shape:
        return None
    name, argument, scale, offset = found
    if not isinstance(argument.shape[-1], int) or ((form := forms.of(argument)).scaled and source is not value):
        return None
    return Gate(name, (form * scale).shifted(offset).map(lambda array: array[..., window]))


def _blend(forms: Forms, terms: Polynomial, state: Value) -> tuple[Gate, Gate | None, Gate] | None:
    """`keep * state + write * candidate`. The write gate is None where it is one minus the keep gate."""
    used = {factor for factors in terms for factor in factors} - {state}
    others = [value for node in forms.body.live_nodes() for value in node.outputs if value in used]  # in a fixed order
    gates = {x: gate for x in others if (gate := _gate(forms, x, state))} if len(others) in (2, 3) else {}
    if len(gates) < len(used):
        return None

    def equals(*wanted: tuple[float, *tuple[Value, ...]]) -> bool:
        return terms == {frozenset(factors): coefficient for coefficient, *factors in wanted}

    for f, i, g in itertools.permutations(gates, 3):
        fits = gates[f].activation == gates[i].activation and not gates[g].form.scaled
        if fits and equals((1, f, state), (1, i, g)):
            return gates[f], gates[i], gates[g]
    for z, n in itertools.permutations(gates, 2):
        if equals((1, z, state), (1, n), (-1, z, n)):
            return gates[z], None, gates[n]
        if equals((1, state), (-1, z, state), (1, z, n)):
            return gates[z].complement(), None, gates[n]
    return None


def _lstm(loop: Loop, hidden: Carry, mask: Mask | None, terms: Polynomial) -> Cell | None:
    (factors, coefficient), *more = terms.items() or [(frozenset(), 0)]
    if more or coefficient != 1 or len(factors) != 2:
        return None
    for (opening, squashed), memory in itertools.product(itertools.permutations(factors), loop.carries):
        squash = _activation(squashed)
        if not squash or not loop.keeps_shape(memory) or memory.current.shape != hidden.current.shape:
            continue
        if memory == hidden or masked_update(loop, memory) != (mask, new := squash[1]) or squash[2:] != (1, 0):
            continue
        forms = Forms(loop, opaque=new)
        output, blend = _gate(forms, opening, new), _blend(forms, _expand(loop, new), memory.current)
        if not output or not blend or output.activation != blend[0].activation:
            continue
        keep, write, candidate = blend
        seen = [(write or keep.complement(), memory.current), (output, new), (keep, memory.current)]
        gates, peepholes = zip(*(_without(gate.form, value) for gate, value in seen), strict=True)
        activations = [keep.activation, candidate.activation, squash[0]]
        return Cell("LSTM", [*gates, candidate.form], activations, [hidden, memory], list(peepholes))
    return None


def _without(form: Form, value: Value) -> tuple[Form, np.ndarray]:
    """The form without its term in `value`, and the scale of that term."""
    scaled = dict(form.scaled)
    scale = scaled.pop(Operand(value), np.zeros_like(form.bias))
    return replace(form, scaled=scaled), scale


def _gru(loop: Loop, hidden: Carry, terms: Polynomial) -> Cell | None:
    forms, state = Forms(loop), Operand(hidden.current)
    blend = _blend(forms, terms, state.value)
    if not blend or blend[1] or state in blend[2].form.products:
        return None
    update, _, (activation, candidate) = blend
    for operand in [*candidate.scaled, *candidate.products]:
        node = operand.value.made_by("Mul") if operand.path is None else None
        for gating, gated in (node.inputs, node.inputs[::-1]) if node else ():
            reset = _gate(forms, gating, state.value)
            if not reset or reset.activation != update.activation or gated.shape != state.value.shape:
                continue
            cell = Cell("GRU", [update.form, reset.form], [update.activation, activation], [hidden])
            if operand in candidate.products and gated is state.value:
                products = {state if key == operand else key: array for key, array in candidate.products.items()}
                return replace(cell, gates=[*cell.gates, replace(candidate, products=products)])
            rest, scale = _without(candidate, operand.value)
            if operand in candidate.scaled and list((inner := forms.of(gated) * scale).products) == [state]:
                whole = rest + replace(inner, bias=np.zeros_like(scale))
                return replace(cell, gates=[*cell.gates, whole], bias_under_reset=inner.bias)
    return None


def _rnn(loop: Loop, hidden: Carry, new: Value) -> Cell | None:
    gate = _gate(Forms(loop), new, hidden.current)
    return Cell("RNN", [gate.form], [gate.activation], [hidden]) if gate and gate.activation != "HardSigmoid" else None
