"""A file as a program: the graph that its outputs reach, its inputs, and its variables."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from onnxloop.errors import OnnxloopError, one_line
from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.io.files import read_bytes
from onnxloop.ops.table import UnknownError
from onnxloop_converters.tensorflow.checkpoint import Checkpoint
from onnxloop_converters.tensorflow.formats import Stored
from onnxloop_converters.tensorflow.loading import Loader, Port
from onnxloop_converters.tensorflow.schema import attributes_of, messages, sizes_of

DEFAULT_SIGNATURE = "serving_default"
PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
# Sinks that are no results: they check, save, initialize or log.
_SILENT = ("Assert", "Assign", "Const", "ControlTrigger", "NoOp", "Placeholder", "Print", "Save", "VarIsInitializedOp")
_SCALARS_MEAN_SCALARS = 22  # before this GraphDef version, a placeholder's empty shape meant "unknown"


@dataclass
class Input:
    value: Value  # its name is the input's
    dtype: int
    shape: tuple[int | None, ...] | None


class Variables:
    """Finds each variable's key as TensorFlow's loader does: in the part of the graph that restores them."""

    def __init__(self, loader: Loader, restore: str, folder: Path):
        self.loader, self.restore, self.folder = loader, restore, folder

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.folder / "variables" / "variables")

    @cached_property
    def _sources(self) -> dict[str, Value]:
        nodes = self.loader.load([f"^{self.restore.partition(':')[0]}"]).walk() if self.restore else ()
        assigned = [node.inputs for node in nodes if node.op in ("Assign", "AssignVariableOp")]
        return {variable.name: source for variable, source in assigned}

    def read(self, variable: Node) -> np.ndarray:
        source = self._sources.get(variable.output.name)
        if source is None or not (restore := source.producer) or restore.op != "RestoreV2":
            raise UnknownError("no value is stored for it: freeze the graph, or export a SavedModel")
        position = restore.outputs.index(source)
        key, part = (x.producer.attrs["value"].string_val[position] for x in restore.inputs[1:])  # type: ignore
        return self._checkpoint.read(key, part.decode())


@dataclass
class Program:
    graph: Graph
    inputs: list[Input]
    outputs: list[str]
    variables: Variables


def read_program(stored: Stored, outputs: Sequence[str], signature: str | None, named: Collection[str]) -> Program:
    """`named` are the inputs that the user mentions: a placeholder with a default is only an input then."""
    message = _parse(stored)
    if stored.message == "SavedModel":
        return _from_saved_model(stored, message, outputs, signature)
    if signature is not None:
        raise OnnxloopError(f"--signature: {stored.path} is a GraphDef, which has none")
    return _from_graph_def(stored, message, outputs, named)


def _from_graph_def(stored: Stored, graph_def: Any, outputs: Sequence[str], named: Collection[str]) -> Program:
    loader, inputs = Loader(graph_def), {}
    old = 0 < graph_def.versions.producer < _SCALARS_MEAN_SCALARS
    for node in graph_def.node:
        if node.op in PLACEHOLDERS or (node.op == "PlaceholderWithDefault" and f"{node.name}:0" in named):
            attrs = attributes_of(node)
            shape = None if old and attrs.get("shape") == () else attrs.get("shape")
            inputs[node.name, 0] = Input(Value(f"{node.name}:0"), attrs.get("dtype", 0), shape)
    names = list(dict.fromkeys(outputs)) or _sinks(graph_def)
    if not names:
        raise OnnxloopError(f"{stored.path} computes nothing, or is truncated")
    graph = _load(loader, names, inputs)
    used = [given for given in inputs.values() if given.value.users or given.value.name in named]
    return Program(graph, used, names, Variables(loader, "", stored.path.parent))


def _parse(stored: Stored) -> Any:
    message, data = getattr(messages, stored.message)(), read_bytes(stored.path)
    try:
        if stored.text:
            text_format.Parse(data.decode("utf-8-sig"), message, allow_unknown_field=True)
        else:
            message.ParseFromString(data)
    except (DecodeError, RecursionError, UnicodeError, text_format.ParseError) as error:
        detail = f": {one_line(error, 120)}" if stored.text else ""
        raise OnnxloopError(f"{stored.path} is a truncated or damaged TensorFlow {stored.message}{detail}") from error
    return message


def _sinks(graph_def: Any) -> list[str]:
    read = {reference.lstrip("^").partition(":")[0] for node in graph_def.node for reference in node.input}
    sinks = [node for node in graph_def.node if node.name not in read and not node.op.startswith(_SILENT)]
    results = [node for node in sinks if node.op not in ("Exit", "RefExit", "Switch") and not _is_pivot(node)]
    return [f"{node.name}:0" for node in results or sinks]


def _is_pivot(node: Any) -> bool:
    """TensorFlow marks both sides of each cond and the body of each loop, whether or not anything needs it."""
    return node.op == "Identity" and any("Switch" in reference.rpartition("/")[2] for reference in node.input[:1])


def _load(loader: Loader, tensors: Sequence[str], inputs: dict[Any, Input]) -> Graph:
    for tensor in tensors:
        if loader.main.port(tensor, "--outputs: it")[1] is None:
            raise OnnxloopError(f"--outputs: {tensor!r} is not a tensor")
    fed: dict[Port, Value] = {port: given.value for port, given in inputs.items()}
    return loader.load(tensors, fed)


def _from_saved_model(stored: Stored, model: Any, outputs: Sequence[str], key: str | None) -> Program:
    served = [meta for meta in model.meta_graphs if list(meta.meta_info_def.tags) == ["serve"]] or model.meta_graphs
    if not served:
        raise OnnxloopError(f"{stored.path} is a truncated or damaged TensorFlow SavedModel")
    meta = served[0]
    signature, loader, inputs = _signature(stored, meta, key), Loader(meta.graph_def), {}
    for port in sorted(signature.inputs, key=lambda port: port.key):
        given = Input(Value(port.key), port.value.dtype, sizes_of(port.value.tensor_shape))
        inputs[loader.main.port(_tensor(port), f"the input {port.key!r}")] = given
    returned = {port.key: port for port in sorted(signature.outputs, key=lambda port: port.key)}
    names = list(dict.fromkeys(outputs)) or list(returned)
    for name in names:
        if name not in returned and name.partition(":")[0] not in loader.main.definitions:
            raise OnnxloopError(f"--outputs: the signature has no {name!r}; it returns {', '.join(returned)}")
    graph = _load(loader, [_tensor(returned[name]) if name in returned else name for name in names], inputs)
    variables = Variables(loader, meta.saver_def.restore_op_name, stored.path.parent)
    return Program(graph, list(inputs.values()), names, variables)


def _signature(stored: Stored, meta: Any, key: str | None) -> Any:
    known = {entry.key: entry.value for entry in meta.signature_def if not entry.key.startswith("__")}
    if not known:
        raise OnnxloopError(f"{stored.path} has no signature: save the model with one")
    chosen = key or (next(iter(known)) if len(known) == 1 else DEFAULT_SIGNATURE)
    if chosen not in known:
        raise OnnxloopError(f"--signature: {stored.path} has no {chosen!r}; it has {', '.join(sorted(known))}")
    if not known[chosen].outputs:
        raise OnnxloopError(f"the signature {chosen!r} of {stored.path} returns nothing")
    return known[chosen]


def _tensor(port: Any) -> str:
    if not port.value.name:
        raise OnnxloopError(f"the signature's {port.key!r} is sparse or ragged, which is not supported")
    return port.value.name
