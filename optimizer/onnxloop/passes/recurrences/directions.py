"""Recurrent operators read their input backwards themselves, and two directions are one operator.

Flip(Flip(x))                              ->   x
LSTM(x);  LSTM(x, direction reverse)       ->   LSTM(x, direction bidirectional)
"""

from onnxloop.analysis.views import flipped_axis
from onnxloop.graph.ir import ABSENT, Graph, Node, Value, constant
from onnxloop.graph.order import ancestors, sort_nodes
from onnxloop.ops.builder import Builder
from onnxloop.ops.layout import permutation
from onnxloop.ops.recurrent import is_cell
from onnxloop.passes.rewriting import Context, Versions, sweep

_SHARED = (0, 4)  # the inputs that have no axis for the direction: X and the lengths
_PLAIN = {"activations", "direction", "hidden_size", "linear_before_reset"}


def unflipped(value: Value, axis: int, build: Builder) -> Value | None:
    """The tensor that `value` reverses along `axis`, if it was made so."""
    if (node := value.made_by("Transpose")) and value.shape is not None:
        inner = unflipped(node.inputs[0], permutation(node)[axis], build)
        return inner and build.transpose(inner, permutation(node))
    return value.producer.inputs[0] if value.producer and flipped_axis(value.producer) == axis else None


def join_directions(graph: Graph, context: Context) -> None:
    sweep(graph, _cancel_flips, context)
    for node in list(graph.walk()):
        if node.removed or not is_cell(node) or not _PLAIN.issuperset(node.attrs):
            continue
        if node.attrs.get("direction") == "reverse" and (forward := _partner(node)):
            _join(forward, node)
            context.done(node, f"joined two {node.op} operators as one bidirectional")


def _cancel_flips(node: Node, build: Builder, context: Context) -> None:
    if (axis := flipped_axis(node)) is not None and (result := unflipped(node.inputs[0], axis, build)):
        node.replace_with(result)
        context.done(node, "cancelled two reversals")


def _partner(node: Node) -> Node | None:
    def facts(node: Node) -> tuple:
        inputs = [x if at in _SHARED or not x or x.shape is None else x.shape for at, x in enumerate(node.inputs)]
        return node.graph, node.domain, node.op, node.attrs | {"direction": ""}, inputs, list(map(bool, node.outputs))

    for other in node.inputs[0].outputs:
        if other.attrs.get("direction", "forward") == "forward" and facts(other) == facts(node):
            needed = ancestors(node.graph, node.inputs + other.inputs) - {ABSENT}
            if needed.isdisjoint(node.outputs + other.outputs):
                return other
    return None


def _join(forward: Node, backward: Node) -> None:
    build = Builder(forward.graph)
    pairs = enumerate(zip(forward.inputs, backward.inputs, strict=True))
    inputs = [a if at in _SHARED or not a else build.concat([a, b], 0) for at, (a, b) in pairs]
    attrs = {"activations": forward.attrs["activations"] * 2} if "activations" in forward.attrs else {}
    both = build.like(forward, inputs, direction="bidirectional", **attrs)
    for side, node in enumerate((forward, backward)):
        for own, joined in zip(node.inputs, inputs, strict=True):
            for reader in own.outputs if own is not joined else ():
                if (
                    reader.op == "Gather"
                    and isinstance(holder := reader.graph.parent, Versions)
                    and holder.graph is build.graph
                ):
                    reader.set_inputs([joined, constant(side)])  # so that the weights are stored once
        node.replace_with(*(x and build.slice(x, int(at == 0), side, side + 1) for at, x in enumerate(both)))
    sort_nodes(build.graph)
