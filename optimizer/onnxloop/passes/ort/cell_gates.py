"""A step cuts a tensor into gates once, and as late as it can.

Slice(z, 0, n); Slice(z, n, 2n); Slice(z, 2n, 3n)       ->   Split(z)
a, b, c = Split(z);  Tanh(a + p); Tanh(b + q); ...      ->   Split(Tanh(z + Concat(p, q, ...)))
"""

import itertools
from collections.abc import Hashable

from onnxloop.analysis.affine import piece
from onnxloop.analysis.equality import signature
from onnxloop.analysis.steps import is_free, only_reader, step_of
from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.ops.builder import Builder
from onnxloop.ops.elementwise import is_elementwise
from onnxloop.ops.failure import can_fail
from onnxloop.ops.table import axis_of
from onnxloop.passes.rewriting import Context

_FEWEST_TOGETHER = 3  # of some gates only: cutting twice costs as much as two operators


def merge_gates(node: Node, build: Builder, context: Context) -> None:
    if node.domain or not (loop := step_of(node)):
        return
    if node.op == "Slice" and _split_once(node, build):
        context.done(loop, "cut a tensor into its gates with one Split")
    elif node.op == "Split" and all(x and piece(x) for x in node.outputs) and _split_later(loop, node, build):
        context.done(loop, "applied one operator across adjacent gates")


def _split_once(node: Node, build: Builder) -> bool:
    if not (cut := piece(node.output)):
        return False
    whole, axis, _ = cut
    slices = [other for other in whole.outputs if other.op == "Slice" and other.graph is node.graph]
    starts = {found[2]: other for other in slices if (found := piece(other.output)) and found[:2] == (whole, axis)}
    parts = [starts[start] for start in sorted(starts)]
    sizes = [part.output.shape[axis] for part in parts]
    if len(parts) < 2 or 0 in sizes or [*sorted(starts), whole.shape[axis]] != [0, *itertools.accumulate(sizes)]:
        return False
    for part, value in zip(parts, build.split(whole, sizes, axis), strict=True):
        part.replace_with(value)
    return True


def _treatment(loop: Loop, gate: Value, axis: int) -> Hashable:
    """Equal for gates whose only readers can be one node."""
    reader = only_reader(gate)
    if not reader or not is_elementwise(reader) or can_fail(reader) or reader.output.shape != gate.shape:
        return gate
    operands: list[Hashable] = []
    for x in _ordered(reader, gate):
        if x is gate:
            operands.append("gate")
        elif not x or (x.array is not None and x.array.size == 1):
            operands.append(x)
        elif (
            is_free(loop, x) and x.shape is not None and x.shape[axis:][:1] == gate.shape[axis:][:1] and x.rank >= -axis
        ):
            operands.append((x.graph is loop.body, x.dtype, x.shape[:axis], x.shape[axis:][1:]))
        else:
            return gate
    return signature(reader), tuple(operands)


def _ordered(reader: Node, gate: Value) -> list[Value]:
    return reader.inputs[::-1] if reader.op in ("Add", "Mul") and reader.inputs[1] is gate else reader.inputs


def _split_later(loop: Loop, node: Node, build: Builder) -> bool:
    whole, gates = node.inputs[0], node.outputs
    axis = axis_of(node, 0) - whole.rank
    groups = [list(group) for _, group in itertools.groupby(gates, lambda gate: _treatment(loop, gate, axis))]
    longest = max(groups, key=len)
    if len(longest) < max(2, min(_FEWEST_TOGETHER, len(gates))):
        return False
    readers = [gate.outputs[0] for gate in longest]
    if len(longest) < len(gates):
        kept = [gate for gate in gates if gate not in longest[1:]]
        sizes = [sum(x.shape[axis] for x in (longest if gate is longest[0] else [gate])) for gate in kept]
        parts = dict(zip(kept, build.split(whole, sizes, axis), strict=True))
        whole = parts.pop(longest[0])
        for gate, part in parts.items():
            gate.replace_with(part)
    inputs = []
    for column in zip(*map(_ordered, readers, longest), strict=True):
        shared = not column[0] or (column[0].array is not None and column[0].array.size == 1)
        inputs.append(whole if column[0] is longest[0] else column[0] if shared else build.concat(column, axis))
    (result,) = build.like(readers[0], inputs)
    for reader, part in zip(readers, build.split(result, [x.shape[axis] for x in longest], axis), strict=True):
        reader.replace_with(part)
    node.remove()
    return True
