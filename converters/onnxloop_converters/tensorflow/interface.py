"""What the model's inputs are declared as, where the file says too little."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from onnxloop.driver.specialize import pinned_array
from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.graph.symbolic import Dim, Symbol, as_atom
from onnxloop.ops.table import known_ints
from onnxloop_converters.tensorflow.dropout import DROPOUT
from onnxloop_converters.tensorflow.reading import Input
from onnxloop_converters.tensorflow.schema import dtype_of
from onnxloop_converters.toolkit import model
from onnxloop_converters.toolkit.table import blaming

Shapes = Mapping[str, Sequence[int | str]]
# Their result is a scalar only if all their operands are.
_ELEMENTWISE = {
    *("Add", "AddV2", "Sub", "Mul", "RealDiv", "Cast", "Maximum", "Minimum", "LogicalAnd", "LogicalOr", "LogicalNot"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
}


def pinned_inputs(inputs: Iterable[Input], pins: Mapping[str, Any]) -> dict[Value, np.ndarray]:
    arrays = {}
    for given in inputs:
        if (name := given.value.name) in pins:
            kind = helper.np_dtype_to_tensor_dtype(_dtype(given))
            arrays[given.value] = pinned_array(pins[name], helper.make_tensor_value_info(name, kind, given.shape))
    return arrays


def declared_inputs(
    inputs: Iterable[Input], pinned: Mapping[Value, np.ndarray], shapes: Shapes, nodes: list[Node]
) -> list[model.Input]:
    """Only a missing rank is filled in: sizes and pins are applied afterwards, as for any model."""
    ranks = dict.fromkeys(_used_as_scalars(nodes), 0) | {value: array.ndim for value, array in pinned.items()}
    declared: list[model.Input] = []
    for given in inputs:
        name = given.value.name
        rank = len(shapes[name]) if name in shapes else ranks.get(given.value)
        sizes = given.shape if given.shape is not None or rank is None else [None] * rank
        declared.append((name, _dtype(given), None if sizes is None else list(sizes)))
    return declared


def equal_sizes(node: Node, operands: list[Value]) -> list[Sequence[Dim]]:
    """Groups of sizes that the operator refuses to take unless they are equal."""
    if any(x.shape is None for x in operands):
        return []
    if node.op == "Select":
        return [*zip(*(x.shape for x in operands if x.shape), strict=False)]
    if node.op == "ConcatV2":
        columns = list(zip(*(x.shape for x in operands[:-1]), strict=False))
        return [column for axis, column in enumerate(columns) if axis != known_ints(operands[-1])[0] % len(columns)]
    return []


def with_equal_sizes(declared: list[model.Input], groups: Iterable[Sequence[Dim]]) -> list[model.Input]:
    """Placeholders have no names for their sizes. Those that must be equal get one, which lets states keep a shape."""
    shapes = {name: list(shape) for name, _, shape in declared if shape is not None}
    for group in set(map(tuple, groups)):
        atoms = [atom.origin for atom in map(as_atom, group) if isinstance(atom, Symbol) and atom.origin]
        places = [(x.name, axis) for x, axis in atoms if axis is not None and x.owner and not x.owner.parent]
        if len(set(places)) > 1:
            names = {shapes[name][axis] for name, axis in places} - {None}
            places += [(name, k) for name, shape in shapes.items() for k, size in enumerate(shape) if size in names]
            first, first_axis = min(places)
            for name, axis in places:
                shapes[name][axis] = f"{first}[{first_axis}]"
    return [(name, dtype, shapes.get(name)) for name, dtype, _ in declared]


def _dtype(given: Input) -> np.dtype:
    with blaming(f"the input {given.value.name!r}"):
        return dtype_of(given.dtype)


def _used_as_scalars(nodes: list[Node]) -> set[Value]:
    """Dropout rates, conditions and bounds. TensorFlow 1 programs seldom give these placeholders a shape."""
    pending = [node.inputs[1] for node in nodes if node.op == DROPOUT]
    pending += [node.condition if isinstance(node, Loop) else node.inputs[0] for node in nodes if node.bodies]
    pending += [value for node in nodes if node.op == "Range" for value in node.inputs]
    found: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if value.producer and value.producer.op in _ELEMENTWISE:
                pending += value.producer.inputs
    return found
