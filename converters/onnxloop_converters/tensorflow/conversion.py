"""The steps from a file to a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxloop.errors import OnnxloopError
from onnxloop.graph.ir import Constant, Graph, Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.passes.frames import FRAME_OPS, REF_OPS
from onnxloop.specialize import pinned_array
from onnxloop_converters.blocks import model
from onnxloop_converters.blocks.table import blaming
from onnxloop_converters.tensorflow.dropout import DROPOUT, mark_dropout
from onnxloop_converters.tensorflow.formats import Stored
from onnxloop_converters.tensorflow.loading import CALLS, CASES, FORWARDED, IFS, WHILES
from onnxloop_converters.tensorflow.operators import TABLE
from onnxloop_converters.tensorflow.reading import PLACEHOLDERS, Input, read_program
from onnxloop_converters.tensorflow.schema import dtype_of
from onnxloop_converters.tensorflow.tidying import STACK_OPS, capture_invariants, needed_values, thread_stacks
from onnxloop_converters.tensorflow.translation import STORED, Translator

_STRUCTURAL = (*FRAME_OPS, *REF_OPS, "_SwitchN", *CALLS, *WHILES, *IFS, *CASES, *FORWARDED, *STACK_OPS, *STORED)
_DROPPED = ("Assert", "ControlTrigger", "NoOp")  # no output reads them
SUPPORTED = frozenset({*TABLE, *_STRUCTURAL, *_DROPPED, *PLACEHOLDERS} - {DROPOUT})

Shapes = Mapping[str, Sequence[int | str]]


def convert_stored(
    stored: Stored, outputs: Sequence[str], signature: str | None, pins: Mapping[str, Any], shapes: Shapes
) -> onnx.ModelProto:
    with blaming(str(stored.path)):
        program = read_program(stored, outputs, signature, {*pins, *shapes})
        graph = program.graph
        capture_invariants(graph)
        thread_stacks(graph, {})
        capture_invariants(graph)
        mark_dropout(graph)
        needed = needed_values(graph)
        nodes = [node for node in graph.walk() if not needed.isdisjoint(node.outputs)]
        _require_supported(nodes)
        scalars = _scalar_inputs(nodes)
        declared = [_declared(given, pins, shapes, given.value in scalars) for given in program.inputs]
        build = model.start(declared)
        inputs = {
            given.value: Constant(pinned_array(pins[x.name], x.declared), x.name) if x.name in pins else x
            for given, x in zip(program.inputs, build.graph.inputs, strict=True)
        }
        translator = Translator(needed, program.variables, inputs)
        try:
            translator.run(graph, build)
        except OnnxloopError as error:
            vague = [name for name, _, shape in declared if shape is None]
            if vague and "rank" in str(error):
                raise OnnxloopError(f"{error}; give the shape of {', '.join(vague)} with --shape") from error
            raise
        return model.finish(build, list(zip(program.outputs, _tensors(graph, translator), strict=True)))


def _require_supported(nodes: list[Node]) -> None:
    if unfed := [node for node in nodes if node.op in PLACEHOLDERS]:
        raise OnnxloopError(f"the outputs need the placeholder {unfed[0].name!r}, which is no input of the signature")
    TABLE.require((node.op, node.name) for node in nodes if not node.bodies and node.op not in STORED)


def _scalar_inputs(nodes: list[Node]) -> set[Value]:
    """What is used as a dropout rate or a condition. TensorFlow 1 programs seldom give these placeholders a shape."""
    pending = [node.inputs[1] for node in nodes if node.op == DROPOUT]
    pending += [node.inputs[0] for node in nodes if node.bodies and not isinstance(node, Loop)]
    pending += [value for node in nodes if isinstance(node, Loop) for value in (node.condition, node.proceed)]
    pending += [value for node in nodes if node.op == "Range" for value in node.inputs]
    found: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if value.producer and value.producer.op in _KEEP_SCALARS:
                pending += value.producer.inputs
    return found


_KEEP_SCALARS = {
    *("Add", "AddV2", "Sub", "Mul", "RealDiv", "Cast", "Maximum", "Minimum", "LogicalAnd", "LogicalOr", "LogicalNot"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
}


def _declared(given: Input, pins: Mapping[str, Any], shapes: Shapes, scalar: bool) -> model.Input:
    name, shape = given.value.name, given.shape
    with blaming(f"the input {name!r}"):
        dtype = dtype_of(given.dtype)
    if shape is None and name in shapes:  # the sizes are applied afterwards, as for any model
        shape = (None,) * len(shapes[name])
    elif shape is None and name in pins:
        element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        shape = pinned_array(pins[name], onnx.helper.make_tensor_value_info(name, element_type, None)).shape
    return name, dtype, () if shape is None and scalar else shape


def _tensors(graph: Graph, translator: Translator) -> list[Value]:
    results = []
    for value in graph.outputs:
        if not isinstance(state := translator.state(value), Value):
            raise OnnxloopError(f"the output {value.name!r} is a list of tensors, not a tensor")
        results.append(state)
    return results
