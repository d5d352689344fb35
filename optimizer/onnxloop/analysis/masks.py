"""Recognizes a state that only advances where a sliced mask is set, written with Where or with products."""

from typing import NamedTuple

from onnxloop.analysis.affine import uniform
from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Carry, Loop
from onnxloop.graph.scalar import BOOL
from onnxloop.graph.symbolic import Shape
from onnxloop.ops.layout import Reshaping
from onnxloop.ops.table import operator_of

_SPREADING = ("Cast", "Expand", "Tile")


class Mask(NamedTuple):
    """Set where `flags`, one boolean per step and batch entry, equals `sense`."""

    flags: Value
    sense: bool

    def inverted(self) -> "Mask":
        return Mask(self.flags, not self.sense)


def masked_update(loop: Loop, carry: Carry) -> tuple[Mask | None, Value]:
    """Where the carry advances, and the value that it takes there."""
    shape, choices = carry.current.shape, []
    if node := carry.next.made_by("Where"):
        choices = _choices(loop, node, shape)
    elif node := carry.next.made_by("Add"):
        choices = [choice for x in node.inputs if x.producer for choice in _choices(loop, x.producer, shape)[:1]]
        choices = choices if all(x.made_by("Mul") for x in node.inputs) else []
    if len(choices) == 2:
        for (mask, new), kept in (choices, choices[::-1]):
            if kept == (mask.inverted(), carry.current) and new.shape == shape:
                return mask, new
    return None, carry.next


def reads_only_under(loop: Loop, node: Node, value: Value, mask: Mask) -> bool:
    return node.inputs.count(value) == 1 and (mask, value) in _choices(loop, node, value.shape)


def _choices(loop: Loop, node: Node, shape: Shape) -> list[tuple[Mask, Value]]:
    """The inputs that `node` lets through, each with the mask under which it does."""
    if node.domain or node.graph is not loop.body or node.output.shape != shape:
        return []
    if node.op == "Where" and (mask := _mask(loop, node.inputs[0], shape)):
        return [(mask, node.inputs[1]), (mask.inverted(), node.inputs[2])]
    pairs = (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ()
    return [(mask, x) for factor, x in pairs if (mask := _mask(loop, factor, shape))]


def _mask(loop: Loop, value: Value, shape: Shape) -> Mask | None:
    sources = {part.element: part.source for part in loop.slices}
    leading, sense, found = shape[:-1], True, None
    while value.shape is not None and value.shape[: len(leading)] == leading:
        if value in sources and value.rank == len(shape):
            value, leading, sources = sources[value], (loop.trips, *leading), {}
            continue
        if sources and (value.graph is not loop.body or value.rank != len(shape)):
            break
        if not sources and value.dtype == BOOL and set(value.shape[len(leading) :]) <= {1}:
            found = Mask(value, sense)
        node = value.producer
        if node is None or node.domain:
            break
        if node.op == "Not" or (node.op == "Sub" and uniform(node.inputs[0]) == 1 and _keeps_rank(node, 1)):
            value, sense = node.inputs[-1], not sense
        elif isinstance(operator_of(node), Reshaping) or (node.op in _SPREADING and _keeps_rank(node, 0)):
            value = node.inputs[0]
        else:
            break
    return found


def _keeps_rank(node: Node, position: int) -> bool:
    return node.inputs[position].shape is not None and node.inputs[position].rank == node.output.rank


def is_twin(loop: Loop, carry: Carry, hidden: Carry) -> bool:
    """Keras carries a masked layer's last output beside its state, and the two always agree."""
    if carry == hidden or not loop.keeps_shape(carry) or carry.current.shape != hidden.current.shape:
        return False
    same_start = carry.initial is hidden.initial or uniform(carry.initial) == uniform(hidden.initial) == 0
    return same_start and masked_update(loop, carry) == masked_update(loop, hidden)
