"""The ONNX files of an export, as graphs of one opset that can be called from one model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import helper

from onnxloop.driver.stepping import call
from onnxloop.errors import OnnxloopError
from onnxloop.graph.ir import Value
from onnxloop.graph.load import Model, standard_opset
from onnxloop.graph.protos import names_of
from onnxloop.io.damage import require_valid
from onnxloop.io.files import Source, read_model
from onnxloop.ops.builder import Builder
from onnxloop.passes.journal import Settings
from onnxloop.passes.prepare import OLDEST_OPSET, prepare, raise_opset
from onnxloop.passes.rewriting import Context

OLDEST_IR_VERSION = 6  # that of the oldest opset


@dataclass
class Part:
    path: Path
    model: Model

    @property
    def inputs(self) -> dict[str, onnx.ValueInfoProto]:
        """Those that have to be fed."""
        return {value.name: value.declared for value in self.model.graph.inputs if value.declared and value.users}

    @property
    def outputs(self) -> dict[str, onnx.ValueInfoProto]:
        return {info.name: info for info in self.model.outputs}

    def call(self, build: Builder, feed: Mapping[str, Value]) -> dict[str, Value]:
        """`feed` may hold more than the part reads."""
        if unknown := [name for name in self.inputs if name not in feed]:
            raise OnnxloopError(f"{self.path} has an input {unknown[0]!r}, and generation has no value for it")
        types = {name: helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for name, x in self.inputs.items()}
        results = call(build, self.model.graph, {name: build.cast(feed[name], dtype) for name, dtype in types.items()})
        return dict(zip(names_of(self.model.outputs), results, strict=True))

    def release(self) -> None:
        """Stop counting as a reader of the weights."""
        self.model.graph.set_outputs(())
        for node in self.model.graph.live_nodes():
            node.remove()


def read_parts(paths: Sequence[Path]) -> tuple[dict[Path, Part], frozenset[Path]]:
    """The parts, and the files that hold their external data."""
    sources = {path: read_model(path) for path in dict.fromkeys(paths)}
    opset = max(OLDEST_OPSET, *(standard_opset(source.model) for source in sources.values()))
    parts = {path: Part(path, _graph_of(source, opset)) for path, source in sources.items()}
    return parts, frozenset(file for source in sources.values() for file in source.data_files)


def _graph_of(source: Source, opset: int) -> Model:
    proto = source.model if standard_opset(source.model) == opset else raise_opset(source.model, opset)
    try:
        model = None if proto is None else prepare(proto, Context("convert", Settings()))
    except Exception:  # it is a fault of ours only if the file is valid
        require_valid(source.model)
        raise
    if model is None:
        raise OnnxloopError(f"ONNX cannot convert {source.path} to opset {opset}: export it with --opset {opset}")
    # A declared size need not be true of both the prompt and a later step, and ONNX Runtime plans memory by it.
    for value in (value for node in model.graph.walk() for value in (*node.inputs, *node.outputs)):
        if value.declared and value.declared.type.HasField("tensor_type") and value.owner is not model.graph:
            element = value.declared.type.tensor_type.elem_type
            value.declared = helper.make_tensor_value_info(value.name, element, None) if element else None
    return model


def joint_header(parts: Sequence[Part]) -> onnx.ModelProto:
    """All of a model but its graph."""
    headers = [part.model.header for part in parts]
    versions = sorted(
        (entry.domain.removeprefix("ai.onnx") and entry.domain, entry.version)
        for h in headers
        for entry in h.opset_import
    )
    functions: dict[tuple[str, str, str], onnx.FunctionProto] = {}
    for function in (function for header in headers for function in header.functions):
        if functions.setdefault((function.domain, function.name, function.overload), function) != function:
            raise OnnxloopError(f"the files of the export define the function {function.name!r} in different ways")
    return onnx.ModelProto(
        ir_version=max(OLDEST_IR_VERSION, *(header.ir_version for header in headers)),
        opset_import=[helper.make_opsetid(domain, version) for domain, version in dict(versions).items()],
        functions=functions.values(),
        producer_name="onnxloop",
    )
