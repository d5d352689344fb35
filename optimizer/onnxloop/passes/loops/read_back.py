"""A body that reads the tensor it fills keeps a small state instead, so that the tensor can be stacked.

loop { ids[:, step] = y;  done = any(ids == END, axis 1) }   ->   loop(seen) { ...; seen |= y == END;  done = seen }
loop { x = ids[:, step];  ids[:, step + 1] = f(x) }          ->   loop(x = ids[:, 0]) { ...; next x = f(x) }
loop { h = hs[-1];  hs = Concat(hs, f(h)) }                  ->   loop(h = hs[-1]) { ...; next h = f(h) }
"""

from typing import NamedTuple

import numpy as np

from onnxloop.analysis.views import one_row
from onnxloop.graph.ir import Node, Value, constant
from onnxloop.graph.loop import Carry, Loop
from onnxloop.graph.scalar import BOOL, FLOAT64, INT32, INT64
from onnxloop.graph.symbolic import Dim, at_most, within
from onnxloop.ops.builder import Builder
from onnxloop.ops.elementwise import is_elementwise
from onnxloop.ops.failure import can_fail
from onnxloop.ops.infer import record
from onnxloop.ops.table import operator_of, replaced

_COMBINE = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceSum": "Add"}


class Writes(NamedTuple):
    """Step i writes row `start + direction * i` of `axis`."""

    axis: int
    start: Dim
    direction: int


def replace_reads(loop: Loop, carry: Carry, writes: Writes, update: Value, build: Builder) -> bool:
    """Replace every read of the carry but the scatter's, or none. `update` is what the scatter writes."""
    size = carry.current.shape[writes.axis]
    position = writes.start + writes.direction * loop.step_symbol.dim
    if not within(position, size):  # else a row might be written twice
        return False
    rows: list[Node] = []
    chains: list[list[Node]] = []
    for tensor, newest in ((carry.current, position - writes.direction), (carry.next, position)):
        for reader in tensor.outputs:
            if reader is carry.next.producer:
                continue
            if reader.graph is not loop.body or reader.domain:
                return False
            if _takes_row(reader, tensor, writes.axis, newest) and within(writes.start - writes.direction, size):
                rows.append(reader)
            elif (chain := _reduction(loop, reader, tensor, writes.axis)) and _rows_agree(carry.initial, writes.axis):
                chains.append(chain)
            else:
                return False
    inside = Builder(loop.body)
    # The Identity keeps `row` valid where the update is itself one of the reads.
    row = inside.op("Identity", inside.reshape(update, replaced(carry.current.shape, writes.axis, 1)))
    for reader in rows:
        newest_row = row
        if reader.inputs[0] is carry.current:
            before = writes.start - writes.direction
            newest_row = _new_state(loop, build.slice(carry.initial, writes.axis, before, before + 1), "row")
            loop.set_next(newest_row, row)
        reader.replace_with(inside.reshape(newest_row, reader.output.shape))
    for chain in chains:
        _keep_running(loop, carry, writes.axis, row, chain, build)
    return True


def replace_last_rows(loop: Loop, carry: Carry, axis: int, added: Value, build: Builder) -> bool:
    """The same for a carry that each step appends `added` to, and reads only the last row or the shape of."""
    first, gain = carry.initial.shape[axis], added.shape[axis]
    if (
        not at_most(1, first)
        or not at_most(1, gain)
        or replaced(carry.initial.shape, axis) != replaced(added.shape, axis)
    ):
        return False
    sizes = {carry.current: first + gain * loop.step_symbol.dim, carry.next: first + gain * (loop.step_symbol.dim + 1)}
    readers = {reader: tensor for tensor in sizes for reader in tensor.outputs if reader is not carry.next.producer}
    for reader, tensor in readers.items():
        last = (-1, tensor.shape[axis] - 1, sizes[tensor] - 1)
        measures = reader.op == "Shape" and not reader.attrs
        if reader.graph is not loop.body or reader.domain:
            return False
        if not measures and not any(_takes_row(reader, tensor, axis, position) for position in last):
            return False
    if not build.sees(first, *added.shape):
        return False
    inside = Builder(loop.body)
    rows = {carry.next: inside.slice(added, axis, gain - 1, gain)}
    rows[carry.current] = _new_state(loop, build.slice(carry.initial, axis, first - 1, first), "row")
    loop.set_next(rows[carry.current], rows[carry.next])
    for reader in carry.final.outputs:  # if there are no others, nothing needs stacking
        if reader.op == "Gather" and not reader.domain and _takes_row(reader, carry.final, axis, -1):
            reader.set_input(0, loop.carries[-1].final)
    for reader, tensor in readers.items():
        if reader.op == "Shape":
            reader.replace_with(inside.vector(replaced(added.shape, axis, sizes[tensor])))
        else:
            reader.replace_with(inside.reshape(rows[tensor], reader.output.shape))
    return True


def _new_state(loop: Loop, initial: Value, name: str) -> Value:
    current = loop.add_carry(initial, name).current
    record(current, initial.dtype, initial.shape)
    return current


def _takes_row(node: Node, tensor: Value, axis: int, position: Dim) -> bool:
    return node.op in ("Gather", "Slice") and node.inputs[0] is tensor and one_row(node) == (axis, position)


def _reduction(loop: Loop, node: Node, value: Value, axis: int) -> list[Node] | None:
    """Nodes that treat each row of `value` alike, followed by an exact reduction over the rows."""
    chain, shape = [node], value.shape
    while node.op not in _COMBINE:
        others = [other for other in node.inputs if other and other is not value]
        if not is_elementwise(node) or can_fail(node) or node.output.shape != shape or len(node.output.users) != 1:
            return None
        if any(loop.body.defines(other) or not _spans_one_row(other, axis - len(shape)) for other in others):
            return None
        value = node.output
        if not value.outputs or (node := value.outputs[0]).graph is not loop.body or node.domain:
            return None
        chain.append(node)
    exact = value.dtype in (INT32, INT64) and node.graph.opset >= 12  # Min and Max take no integers before
    operator = operator_of(node)
    known = node.inputs[0] is value and operator.batches(node, [True]) and operator.mixes(node, 0, axis)
    return chain if exact and known and not loop.body.defines(node.input(1)) else None


def _spans_one_row(value: Value, axis: int) -> bool:
    """`axis` counts from the end, as broadcasting does."""
    return value.shape is not None and (-axis > value.rank or value.shape[axis] == 1)


def _rows_agree(tensor: Value, axis: int) -> bool:
    if tensor.array is not None:
        return bool(tensor.array.size and (tensor.array == tensor.array.take([0], axis)).all())
    if expand := tensor.made_by("Expand"):
        return _spans_one_row(expand.inputs[0], axis - tensor.rank)
    return tensor.made_by("ConstantOfShape") is not None


def _keep_running(loop: Loop, carry: Carry, axis: int, row: Value, chain: list[Node], build: Builder) -> None:
    """The reduction is that of the rows written so far, combined with that of the rows still as they began."""
    inside, result, combine = Builder(loop.body), chain[-1].output, _COMBINE[chain[-1].op]
    fresh = carry.next in chain[0].inputs

    # ONNX Runtime sums integers in float64 and saturates, which a count of flags cannot tell from Add.
    counts = (cast := chain[-1].inputs[0].made_by("Cast")) is not None and cast.inputs[0].dtype == BOOL
    dtype = FLOAT64 if combine == "Add" and not counts else result.dtype

    def reduced(value: Value, builder: Builder) -> Value:
        old = carry.next if fresh else carry.current
        for node in chain:
            value = builder.cast(value, dtype) if node is chain[-1] else value
            value, old = builder.like(node, [value if x is old else x for x in node.inputs])[0], node.output
        return value

    limits = np.iinfo(result.dtype)
    neutral = constant({"Max": limits.min, "Min": limits.max, "Add": 0}[combine], dtype)
    running = _new_state(loop, build.expand(neutral, result.shape), "running")
    updated = inside.op(combine, running, reduced(row, inside))
    loop.set_next(running, updated)
    blank = reduced(build.slice(carry.initial, axis, 0, 1), build)
    unwritten = inside.op("Sub", build.size(carry.current.shape[axis] - fresh), loop.index)
    if combine == "Add":
        rest = inside.op("Mul", blank, inside.cast(unwritten, dtype))
    else:
        rest = inside.op("Where", inside.op("Greater", unwritten, constant(0)), blank, neutral)
    total = inside.op(combine, updated if fresh else running, rest)
    result.replace_with(_saturated(total, result.dtype, inside) if dtype == FLOAT64 else total)
    for node in chain:
        node.remove()


def _saturated(x: Value, dtype: np.dtype, build: Builder) -> Value:
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    below = build.cast(build.op("Max", x, constant(low, FLOAT64)), dtype)
    return build.op("Where", build.op("Less", x, constant(high, FLOAT64)), below, constant(high, dtype))
