"""A model as an ordinary `gs.Graph` and back, with what graphsurgeon's importer and exporter would lose."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import GraphProto, ModelProto, NodeProto
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter
from onnx_graphsurgeon.importers.onnx_importer import OnnxImporter
from onnx_graphsurgeon.ir.tensor import LazyValues, SparseValues

from onnxloop.graph.ir import SEQUENCE, TENSOR, Constant, is_plain
from onnxloop.graph.load import load, survives_graphsurgeon, without
from onnxloop.graph.protos import copy_of, name_nodes, names_of, nested_graphs, nested_nodes, subgraphs
from onnxloop.graph.save import save

_FUNCTIONS_SINCE = 8  # IR version


class Exchange:
    """Names are made unique first, so that each part finds its original again by name."""

    def __init__(self, model: ModelProto):
        self._model = model = save(load(model))
        name_nodes(model)
        graphs = nested_graphs(model.graph)
        self._nodes = {node.name: node for node in nested_nodes(model.graph.node)}
        self._positions = {name: position for position, name in enumerate(self._nodes)}
        self._weights = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self._values = {v.name: v for graph in graphs for v in (*graph.value_info, *graph.output, *graph.input)}
        # An input with a default can be fed, so it must not look like a constant.
        self._defaults = set(names_of(model.graph.input)) & self._weights.keys() if model.ir_version >= 4 else set()

    def imported(self) -> gs.Graph:
        shown = copy_of(self._model)
        _keep(shown.graph.initializer, [tensor.name not in self._defaults for tensor in shown.graph.initializer])
        for node in nested_nodes(shown.graph.node):
            _keep(node.attribute, list(map(survives_graphsurgeon, node.attribute)))
        graph = gs.import_onnx(shown)
        for tensor in _tensors(graph):
            if isinstance(tensor, gs.Variable) and tensor.type not in (TENSOR, SEQUENCE):
                tensor.dtype = None  # the exporter raises on an optional or a map
        return graph

    def exported(self, graph: gs.Graph) -> ModelProto:
        """In the original order where that can be, and with each weight once."""
        for tensor in _tensors(graph):
            if isinstance(tensor, gs.Constant) and not isinstance(tensor._values, SparseValues):
                tensor.values = self._encoded(tensor)
        edited = gs.export_onnx(graph, do_type_check=False)
        root, *bodies = nested_graphs(edited.graph)
        self._share_weights(root, bodies)
        for scope in (*reversed(bodies), root):
            self._restore_graph(scope)
        kept = set(names_of(edited.graph.initializer))
        defaults = [name for name in names_of(edited.graph.input) if name in self._defaults and name not in kept]
        edited.graph.initializer.extend(self._weights[name] for name in defaults)
        _restore_notes(edited.graph, self._model.graph)
        result = without(self._model, {"graph", "opset_import", "functions"})
        result.graph.CopyFrom(edited.graph)
        result.opset_import.extend(edited.opset_import)
        result.functions.extend(map(self._restored_function, edited.functions))
        result.ir_version = max(result.ir_version, _FUNCTIONS_SINCE if result.functions else 4)
        return save(load(result))

    def _encoded(self, tensor: gs.Constant) -> LazyValues | np.ndarray:
        """Values that were only read keep their bytes. The exporter would spoil strings and narrow types."""
        values = tensor._values
        if isinstance(values, LazyValues):
            return values
        original = self._weights.get(tensor.name)
        if original and original.data_location != original.EXTERNAL:
            before = onnx.numpy_helper.to_array(original)
            if (before.dtype, before.shape, before.tobytes()) == (values.dtype, values.shape, values.tobytes()):
                return Constant(original)._values
        return values if is_plain(values.dtype) else Constant(values)._values

    def _share_weights(self, root: GraphProto, bodies: list[GraphProto]) -> None:
        """The exporter copies a weight into each body that reads it."""
        held = {tensor.name: tensor for tensor in root.initializer}
        for body in bodies:
            for tensor in body.initializer:
                if tensor.name in self._weights and tensor.name not in held:
                    root.initializer.append(tensor)
                    held[tensor.name] = root.initializer[-1]
            _keep(body.initializer, [held.get(tensor.name) != tensor for tensor in body.initializer])

    def _restore_graph(self, graph: GraphProto) -> None:
        for value in (*graph.input, *graph.output, *graph.value_info):
            if original := self._values.get(value.name):
                same = _as_exported(original) == value.type
                value.MergeFrom(onnx.ValueInfoProto(doc_string=original.doc_string))
                value.metadata_props.extend(original.metadata_props)
                if same:
                    value.CopyFrom(original)
        last, places = 0, {}
        for number, node in enumerate(graph.node):
            places[number] = last = self._positions.get(node.name, last)
            if (source := self._nodes.get(node.name)) and source.op_type == node.op_type:
                _restore_node(node, source)
        if (order := sorted(places, key=places.__getitem__)) != list(places):
            graph.node.extend([graph.node[number] for number in order])
            del graph.node[: len(order)]

    def _restored_function(self, function: onnx.FunctionProto) -> onnx.FunctionProto:
        for original in self._model.functions:
            if (original.domain, original.name) == (function.domain, function.name):
                alone = ModelProto(opset_import=self._model.opset_import, functions=[original])
                alone.graph.name = "empty"
                if gs.export_onnx(gs.import_onnx(alone)).functions[0] == function:
                    return original
        return function


def _tensors(graph: gs.Graph) -> Iterator[gs.Tensor]:
    for scope in (graph, *graph.subgraphs(recursive=True)):
        yield from scope.tensors().values()


def _keep(field: Any, wanted: list[bool]) -> None:
    for position in reversed(range(len(wanted))):
        if not wanted[position]:
            del field[position]


def _as_exported(value: onnx.ValueInfoProto) -> onnx.TypeProto:
    """What is left of its type if nobody touches it."""
    if value.type.WhichOneof("value") not in (TENSOR, SEQUENCE):
        return onnx.TypeProto()
    return OnnxExporter.export_value_info_proto(OnnxImporter.import_tensor(value), False).type


def _restore_node(node: NodeProto, original: NodeProto) -> None:
    node.MergeFrom(without(original, {"input", "output", "attribute", "domain"}))
    present = set(names_of(node.attribute))
    node.attribute.extend(a for a in original.attribute if not survives_graphsurgeon(a) and a.name not in present)
    bodies = {body.name: body for body in subgraphs(original)}
    for body in subgraphs(node):
        if body.name in bodies:
            _restore_notes(body, bodies[body.name])


def _restore_notes(graph: GraphProto, original: GraphProto) -> None:
    for field in ("metadata_props", "quantization_annotation"):
        if not getattr(graph, field):
            getattr(graph, field).extend(getattr(original, field))
