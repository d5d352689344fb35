"""Rows that were taken from one tensor one by one and put together again are taken at once.

Concat(Unsqueeze(x[0]), Unsqueeze(x[1]), Unsqueeze(x[2]), y)   ->   Concat(x[0:3], y)
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxloop.analysis.affine import piece
from onnxloop.graph.ir import Constant, Node, Value
from onnxloop.graph.symbolic import Symbol
from onnxloop.ops.builder import Builder
from onnxloop.ops.emitter import can_reshape, differ_by_ones
from onnxloop.ops.layout import Reshaping
from onnxloop.ops.table import axis_of, operator_of, replaced
from onnxloop.passes.loops.sequences import can_concatenate, concatenated
from onnxloop.passes.rewriting import Context

_FEWEST_ROWS = 3


class _Row(NamedTuple):
    source: Value
    axis: int
    position: int


class _Rows:
    """Tells which values are rows, reading each Split once however many outputs it has."""

    def __init__(self, opset: int):
        self.opset = opset
        self.unbound: dict[Node, dict[Value, int]] = {}

    def row(self, value: Value) -> _Row | None:
        shape = value.shape
        while (node := value.producer) and isinstance(operator_of(node), Reshaping):
            value = node.inputs[0]
        if node is None or node.domain or shape is None or value.shape is None or not node.inputs:
            return None
        found = self._taken(node, value) if node.inputs[0].shape is not None else None
        if found is None:
            return None
        steps, own = Symbol().dim, replaced(found.source.shape, found.axis)
        fits = differ_by_ones(own, value.shape) and can_reshape((steps, *own), (steps, *shape), self.opset)
        return found if fits else None

    def _taken(self, node: Node, value: Value) -> _Row | None:
        source = node.inputs[0]
        if node.op == "Gather" and isinstance(position := node.inputs[1].item, int):
            return _Row(source, axis_of(node, 0), position)
        if node.op == "Split":
            axis = axis_of(node, 0)
            if node not in self.unbound:
                single = all(x and x.shape is not None and x.shape[axis] == 1 for x in node.outputs)
                self.unbound[node] = {x: at for at, x in enumerate(node.outputs) if single}
            return _Row(source, axis, self.unbound[node][value]) if self.unbound[node] else None
        cut = piece(value)
        return _Row(*cut) if cut and value.shape[cut[1]] == 1 else None

    def groups(self, values: Sequence[Value]) -> list[tuple[list[Value], list[_Row]]]:
        """The values in order, with evenly spaced rows of one tensor together."""
        groups: list[tuple[list[Value], list[_Row]]] = []
        for value in values:
            row = self.row(value)
            if row and groups and _continues(groups[-1][1], row) and value.shape == groups[-1][0][0].shape:
                groups[-1][0].append(value)
                groups[-1][1].append(row)
            else:
                groups.append(([value], [row] if row else []))
        return groups


def _continues(rows: list[_Row], row: _Row) -> bool:
    if not rows or rows[-1][:2] != row[:2] or not (stride := row.position - rows[-1].position):
        return False
    return len(rows) == 1 or stride == rows[1].position - rows[0].position


def _together(values: list[Value], rows: list[_Row], build: Builder) -> Value:
    if len(values) == 1:
        return build.unsqueeze(values[0], [0])
    source, axis, start = rows[0]
    taken = build.rows(source, axis, start, rows[1].position - start, len(rows))
    return build.reshape(taken, (len(rows), *values[0].shape))


def stacked(values: Sequence[Value], build: Builder) -> Value:
    """Values of one shape, along a new first axis."""
    if all(value.array is not None for value in values):
        return Constant(np.array([value.array for value in values]))
    return build.concat([_together(*group, build) for group in _Rows(build.opset).groups(values)], 0)


def join_rows(node: Node, build: Builder, context: Context) -> None:
    if node.op != "Concat" or node.domain or len(node.inputs) < _FEWEST_ROWS or node.output.content is not None:
        return
    axis, parts = node.attrs["axis"], []
    for values, rows in _Rows(build.opset).groups(node.inputs):
        if len(rows) >= _FEWEST_ROWS and values[0].shape and can_concatenate(values[0].shape, axis, build.opset):
            values = [concatenated(_together(values, rows, build), axis, build)]
        parts += values
    if len(parts) < len(node.inputs):
        node.replace_with(build.concat(parts, axis))
        context.done(node, "took adjacent rows at once")
