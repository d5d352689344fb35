"""ModelProto to graph. graphsurgeon's own importer loses metadata and confuses shadowed names."""

from collections import ChainMap
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx
from onnx import AttributeProto
from onnx_graphsurgeon.importers.onnx_importer import OnnxImporter

from onnxloop.errors import OnnxloopError
from onnxloop.graph.ir import ABSENT, Constant, Graph, Node, Value, weight_of
from onnxloop.graph.order import sort_nodes

Message = TypeVar("Message", onnx.ModelProto, onnx.GraphProto, onnx.NodeProto)
_NODE_FIELDS = frozenset({"input", "output", "name", "op_type", "attribute", "domain"})


@dataclass
class Model:
    graph: Graph
    header: onnx.ModelProto  # all but the graph
    outputs: list[onnx.ValueInfoProto]  # names and types belong to the positions, whatever value ends up there


def standard_opset(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def without(message: Message, names: Container[str]) -> Message:
    """A copy that lacks some fields, made without touching them."""
    return type(message)(**{field.name: value for field, value in message.ListFields() if field.name not in names})


def load(model: onnx.ModelProto) -> Model:
    """`model` is read, never changed."""
    graph = _load_graph(model.graph, ChainMap(), standard_opset(model), inputs_override=model.ir_version >= 4)
    header = without(model, {"graph"})
    graph.ir_version, graph.import_domains = header.ir_version, list(header.opset_import)
    graph.function_protos = header.functions
    return Model(graph, header, list(model.graph.output))


def _load_graph(proto: onnx.GraphProto, outer: ChainMap[str, Value], opset: int, inputs_override: bool = True) -> Graph:
    declared = {info.name: info for info in [*proto.value_info, *proto.output]}
    graph = Graph(opset, [Value(info.name, info) for info in proto.input], proto.name)
    graph.notes = without(proto, {"node", "name", "initializer", "input", "output", "value_info"})
    scope = outer.new_child({value.name: value for value in graph.inputs})
    for tensor in proto.initializer:
        if tensor.name in scope.maps[0]:
            graph.notes.initializer.append(tensor)
            if inputs_override:  # before IR 4, every initializer is listed as an input and none can be fed
                continue
        scope[tensor.name] = weight_of(tensor, tensor.name)
        scope[tensor.name].declared = declared.get(tensor.name)
        if inputs_override and isinstance(scope[tensor.name], Constant):
            graph.spare.append(scope[tensor.name])
    for sparse in proto.sparse_initializer:
        graph.spare.append(value := Value(sparse.values.name))
        scope[value.name], value.owner = value, graph
    for node in proto.node:
        scope.update({name: Value(name, declared.get(name)) for name in node.output if name})
    names = {"": ABSENT, **scope.maps[0]}

    def find(name: str) -> Value:
        value = names[name] if name in names else outer.get(name)
        if value is None:
            raise OnnxloopError(f"the model reads '{name}', which nothing defines")
        return value

    for source in proto.node:
        attrs = {attribute.name: _load_attribute(attribute, scope, opset) for attribute in source.attribute}
        domain = "" if source.domain == "ai.onnx" else source.domain
        loaded = Node(source.op_type, map(find, source.input), map(find, source.output), attrs, source.name, domain)
        if any(field.name not in _NODE_FIELDS for field, _ in source.ListFields()):
            loaded.notes = without(source, _NODE_FIELDS)
        graph.append(loaded)
    graph.set_outputs(find(info.name) for info in proto.output)
    sort_nodes(graph)
    return graph


def _load_attribute(attribute: AttributeProto, scope: ChainMap[str, Value], opset: int) -> Any:
    """In a form that graphsurgeon exports, except for an empty list, which keeps its type."""
    match attribute.type:
        case AttributeProto.GRAPH:
            return _load_graph(attribute.g, scope, opset)
        case AttributeProto.GRAPHS if attribute.graphs:
            return [_load_graph(graph, scope, opset) for graph in attribute.graphs]
        case AttributeProto.TENSOR:
            return weight_of(attribute.t, attribute.t.name)
    if survives_graphsurgeon(attribute):
        return OnnxImporter.import_attributes([attribute], {}, {}, opset, None)[attribute.name]
    value = onnx.helper.get_attribute_value(attribute)
    return value if value not in (None, []) or attribute.type == AttributeProto.INTS else attribute


def survives_graphsurgeon(attribute: AttributeProto) -> bool:
    """It drops some kinds, decodes all text, and cannot export an empty list."""
    if attribute.type in (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS):
        items = attribute.ints or attribute.floats or attribute.strings
        return bool(items) and all(map(bytes.isascii, attribute.strings))
    kinds = AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING, AttributeProto.TENSOR, AttributeProto.GRAPH
    return attribute.type in kinds and attribute.s.isascii()
