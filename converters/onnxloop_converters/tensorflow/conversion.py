"""The steps from a file to a model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from onnxloop.errors import OnnxloopError
from onnxloop.graph.ir import Constant, Graph, Node, Value
from onnxloop.io.limits import MOST_DEPTH, TOO_DEEP
from onnxloop.passes.frames import FRAME_OPS, REF_OPS
from onnxloop_converters.tensorflow.dropout import DROPOUT, mark_dropout
from onnxloop_converters.tensorflow.formats import Stored
from onnxloop_converters.tensorflow.handles import ADD_ROWS, HANDLE_OPS, thread_handles
from onnxloop_converters.tensorflow.interface import Shapes, declared_inputs, pinned_inputs, with_equal_sizes
from onnxloop_converters.tensorflow.loading import CALLS, CASES, FORWARDED, IFS, WHILES
from onnxloop_converters.tensorflow.operators import TABLE
from onnxloop_converters.tensorflow.reading import PLACEHOLDERS, Program, read_program
from onnxloop_converters.tensorflow.tidying import capture_invariants, needed_values, number_in, take_known_branches
from onnxloop_converters.tensorflow.translation import STORED, Translator
from onnxloop_converters.toolkit import model
from onnxloop_converters.toolkit.table import blaming

_STRUCTURAL = (*FRAME_OPS, *REF_OPS, "_SwitchN", *CALLS, *WHILES, *IFS, *CASES, *FORWARDED, *HANDLE_OPS, *STORED)
_DROPPED = ("Assert", "ControlTrigger", "NoOp")  # no output reads them
SUPPORTED = frozenset({*TABLE, *_STRUCTURAL, *_DROPPED, *PLACEHOLDERS} - {ADD_ROWS, DROPOUT})


def convert_stored(
    stored: Stored, outputs: Sequence[str], signature: str | None, pins: Mapping[str, Any], shapes: Shapes
) -> onnx.ModelProto:
    with blaming(str(stored.path)):
        try:
            program = read_program(stored, outputs, signature, {*pins, *shapes})
            if _depth(program.graph) > MOST_DEPTH:
                raise OnnxloopError(TOO_DEEP)
        except RecursionError:
            raise OnnxloopError(TOO_DEEP) from None
        pinned = pinned_inputs(program.inputs, pins)
        _tidy(program.graph, pinned)
        return _translated(program, pinned, shapes)


def _depth(graph: Graph) -> int:
    return max((1 + _depth(body) for node in graph.live_nodes() for body in node.bodies), default=0)


def _tidy(graph: Graph, pinned: Mapping[Value, np.ndarray]) -> None:
    scalars = {value: array.item() for value, array in pinned.items() if not array.ndim}
    capture_invariants(graph)
    take_known_branches(graph, lambda value: scalars[value] if value in scalars else number_in(value))
    thread_handles(graph)
    capture_invariants(graph)
    mark_dropout(graph)


def _translated(program: Program, pinned: Mapping[Value, np.ndarray], shapes: Shapes) -> onnx.ModelProto:
    needed = needed_values(program.graph)
    nodes = [node for node in program.graph.walk() if not needed.isdisjoint(node.outputs)]
    _require_supported(nodes)
    declared = declared_inputs(program.inputs, pinned, shapes, nodes)
    while True:
        build = model.start(declared)
        inputs = {given.value: x for given, x in zip(program.inputs, build.graph.inputs, strict=True)}
        inputs |= {value: Constant(array, value.name) for value, array in pinned.items()}
        translator = Translator(needed, program.variables, inputs)
        with _hint_at_ranks(inputs.values()):
            translator.run(program.graph, build)
        if declared == (declared := with_equal_sizes(declared, translator.equal_sizes)):
            break
    results = []
    for name, value in zip(program.outputs, program.graph.outputs, strict=True):
        if not isinstance(state := translator.state(value), Value):
            raise OnnxloopError(f"the output {name!r} is a list of tensors, not a tensor")
        results.append((name, state))
    return model.finish(build, results)


@contextmanager
def _hint_at_ranks(inputs: Iterable[Value]) -> Iterator[None]:
    try:
        yield
    except OnnxloopError as error:
        if vague := [x.name for x in inputs if x.shape is None]:
            raise OnnxloopError(f"{error}; give the shape of {', '.join(vague)} with --shape") from error
        raise


def _require_supported(nodes: list[Node]) -> None:
    if unfed := [node for node in nodes if node.op in PLACEHOLDERS]:
        raise OnnxloopError(f"the outputs need the placeholder {unfed[0].name!r}, which is no input of the signature")
    TABLE.require((node.op, node.name) for node in nodes if not node.bodies and node.op not in STORED)
