"""Finds the arithmetic that TensorFlow writes for dropout, so that it can go where nothing is dropped.

y * Floor(keep + uniform),  y * Cast(uniform >= rate),  SelectV2(uniform >= rate, y, 0)   ->   _Dropout(y, ...)
"""

from onnxloop.graph.ir import Graph, Node, Value
from onnxloop_converters.tensorflow.tidying import number_in

DROPOUT = "_Dropout"  # of the scaled tensor, the share that is kept or dropped, and the shape of the noise


def mark_dropout(graph: Graph) -> None:
    for node in graph.walk():
        choices = []
        if node.op == "Mul" and len(node.inputs) == 2:
            choices = [node.inputs, node.inputs[::-1]]
        elif node.op == "SelectV2" and len(node.inputs) == 3 and _number(node.inputs[2]) == 0:
            choices = [node.inputs[:2]]
        for mask, scaled in choices:
            if found := _mask(mask):
                share, shape, keeps = found
                node.op, node.attrs = DROPOUT, {"keeps": keeps}
                node.set_inputs([scaled, share, shape])
                break


def _operands(value: Value, count: int, *ops: str) -> list[Value]:
    node: Node | None = value.producer
    return node.inputs if node and node.op in ops and len(node.inputs) == count else []


def _mask(mask: Value) -> tuple[Value, Value, bool] | None:
    (inner,) = _operands(mask, 1, "Cast") or [mask]
    if (compared := _operands(inner, 2, "GreaterEqual")) and (shape := _noise_shape(compared[0])):
        return compared[1], shape, False
    terms = [term for total in _operands(mask, 1, "Floor") for term in _operands(total, 2, "Add", "AddV2")]
    if terms and (shape := _noise_shape(terms[1])):
        return terms[0], shape, True
    return None


def _noise_shape(noise: Value) -> Value | None:
    """The shape of noise that is uniform between 0 and 1 and serves this mask alone."""
    for ops, neutral in ((("Add", "AddV2"), 0), (("Mul",), 1)):
        if len(noise.users) == 1 and (terms := _operands(noise, 2, *ops)) and _number(terms[1]) == neutral:
            noise = terms[0]
    shapes = _operands(noise, 1, "RandomUniform") if len(noise.users) == 1 else []
    return shapes[0] if shapes and all(len(user.output.users) == 1 for user in noise.outputs) else None


def _number(value: Value) -> float | None:
    if terms := _operands(value, 2, "Sub"):
        a, b = map(number_in, terms)
        return None if a is None or b is None else a - b
    return number_in(value)
