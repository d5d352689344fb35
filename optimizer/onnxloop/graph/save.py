"""Graph to ModelProto, with unique names, each weight once, and only the annotations that were proven."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter

from onnxloop.graph.ir import ABSENT, SEQUENCE, TENSOR, Constant, Graph, Node, Value, Weight
from onnxloop.graph.load import Model
from onnxloop.graph.names import Names
from onnxloop.graph.symbolic import Symbol, as_atom

# ONNX's shape inference does not look at outer constants, so each body gets its own axes and shapes.
_COPIED_BYTES = 64


def save(model: Model) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.header)
    Writer(model.graph, model.outputs, constant_nodes=proto.ir_version < 4).write(proto.graph)
    return proto


def type_of(value: Value, dim_names: bool = True) -> onnx.TypeProto:
    """What is proven of `value`; what was declared, where inference has not run or knows no better."""
    declared = value.declared.type if value.declared else onnx.TypeProto()
    if not value.inferred or value.dtype is None or value.type not in (TENSOR, SEQUENCE):
        return declared
    if value.shape is None and value.declared and _is_near_scan(value):
        return declared
    shape = None
    if value.type == TENSOR and value.shape is not None:
        shape = [dim if isinstance(dim, int) else _dim_name(dim) if dim_names else None for dim in value.shape]
    proven = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
    return proven if value.type == TENSOR else helper.make_sequence_type_proto(proven)


def _is_near_scan(value: Value) -> bool:
    """ONNX Runtime cannot run a Scan unless it knows the ranks of the body's outputs, if only from annotations."""
    holders = [user for user in value.users if isinstance(user, Node)]
    holders += [s.parent for user in value.users for s in _scope(user).scopes() if s.parent]
    return any(holder.op == "Scan" for holder in holders)


def _scope(user: Node | Graph) -> Graph:
    return user.graph if isinstance(user, Node) else user


def _dim_name(dim: Any) -> str | None:
    atom = as_atom(dim)
    named = isinstance(atom, Symbol) and atom.origin and atom.origin[1] is not None
    return atom.name or None if named and isinstance(atom, Symbol) else None


def make_attribute(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, onnx.AttributeProto):
        return value
    if isinstance(value, list) and not value:  # graphsurgeon cannot tell its type
        return onnx.AttributeProto(name=name, type=onnx.AttributeProto.INTS)
    value = Constant(value, "") if isinstance(value, np.ndarray) else value
    (attribute,) = OnnxExporter.export_attributes({name: value})
    if attribute.HasField("t") and not attribute.t.name:
        attribute.t.ClearField("name")
    return attribute


class Writer:
    """Writes a graph and all inside it.

    `anonymous` leaves out every name from the model, so that equal computations give equal bytes.
    """

    def __init__(
        self, root: Graph, outputs: list[onnx.ValueInfoProto], constant_nodes: bool = False, anonymous: bool = False
    ):
        self.root, self.interface, self.constant_nodes, self.anonymous = root, outputs, constant_nodes, anonymous
        self.value_names, self.node_names = Names(), Names()
        self.names: dict[Value | tuple[Value, Graph], str] = {ABSENT: ""}
        for value in root.inputs:
            self._name(value)
        for value, info in zip(root.outputs, outputs, strict=True):
            if info.name not in self.value_names.taken:
                self.value_names.claim(info.name)
                if value.graph is root and value.producer:
                    self.names.setdefault(value, info.name)
        self.constants = self._place_constants()

    def write(self, proto: onnx.GraphProto) -> None:
        self._write_graph(self.root, proto)

    def _name(self, value: Value, reader: Graph | None = None) -> str:
        key = (value, reader) if reader and self._is_copied(value) else value
        if key not in self.names:
            self.names[key] = self.value_names.claim("v" if self.anonymous else value.name or "value")
        return self.names[key]

    def _is_copied(self, value: Value) -> bool:
        return isinstance(value, Constant) and value.size * value.dtype.itemsize <= _COPIED_BYTES

    def _place_constants(self) -> dict[Graph, list[Weight]]:
        """Each constant goes to the innermost graph that holds all of its readers."""
        readers: dict[Weight, dict[Graph, None]] = defaultdict(dict)
        for graph in [self.root, *(body for node in self.root.walk() for body in node.bodies)]:
            unread = [value for value in graph.spare if not value.users]
            for value in [*(value for node in graph.live_nodes() for value in node.inputs), *graph.outputs, *unread]:
                if isinstance(value, Weight):
                    readers[value][graph] = None
        homes: dict[Graph, list[Weight]] = defaultdict(list)
        listed = {tensor.name: tensor for tensor in self.root.notes.initializer}
        for value, graphs in readers.items():
            if not isinstance(value.source, np.ndarray) and listed.get(value.name) == value.source:
                self.names.update({value: value.name} | {(value, graph): value.name for graph in graphs})
            elif self._is_copied(value):
                for graph in graphs:
                    homes[graph].append(value)
            else:
                chains = [graph.scopes() for graph in graphs]
                homes[next(scope for scope in chains[0] if all(scope in chain for chain in chains))].append(value)
        return homes

    def _describe(self, value: Value, name: str) -> onnx.ValueInfoProto:
        info = onnx.ValueInfoProto()
        if value.declared and not self.anonymous:
            info.CopyFrom(value.declared)
        info.name = name
        info.ClearField("type")
        if (proven := type_of(value, dim_names=not self.anonymous)).WhichOneof("value"):
            info.type.CopyFrom(proven)
        return info

    def _write_graph(self, graph: Graph, proto: onnx.GraphProto) -> None:
        if not self.anonymous:
            proto.CopyFrom(graph.notes)
        proto.name = "body" if self.anonymous else graph.name or "body"
        for value in graph.inputs:
            keep = graph is self.root and value.declared and not self.anonymous
            proto.input.append(value.declared if keep else self._describe(value, self._name(value)))
        sparse_values = [value for value in graph.spare if not isinstance(value, Constant)]
        for sparse, value in zip(proto.sparse_initializer, sparse_values, strict=True):
            sparse.values.name = self._name(value)
        for weight in self.constants.get(graph, ()):
            self._write_constant(weight, self._name(weight, graph), proto)
        for node in graph.live_nodes():
            self._write_node(node, proto.node.add())
        self._write_outputs(graph, proto)
        returned = {info.name for info in proto.output}
        annotated = [*self.constants.get(graph, ()), *(value for node in graph.live_nodes() for value in node.outputs)]
        for value in annotated:
            if value.declared and not self.anonymous and (name := self._name(value, graph)) not in returned:
                proto.value_info.append(self._describe(value, name))

    def _write_constant(self, value: Weight, name: str, proto: onnx.GraphProto) -> None:
        if self.constant_nodes:
            node = proto.node.add(op_type="Constant", output=[name])
            tensor = node.attribute.add(name="value", type=onnx.AttributeProto.TENSOR).t
        else:
            tensor = proto.initializer.add()
        if isinstance(value, Constant) and (self.anonymous or isinstance(value.source, np.ndarray)):
            tensor.CopyFrom(onnx.numpy_helper.from_array(value.array))
        elif isinstance(value.source, onnx.TensorProto):
            tensor.CopyFrom(value.source)
        tensor.name = name

    def _write_node(self, node: Node, proto: onnx.NodeProto) -> None:
        if node.notes and not self.anonymous:
            proto.CopyFrom(node.notes)
        proto.op_type = node.op
        if node.domain:
            proto.domain = node.domain
        if node.name and not self.anonymous:
            proto.name = self.node_names.claim(node.name)
        proto.input.extend(self._name(value, node.graph) for value in node.inputs)
        proto.output.extend(self._name(value) for value in node.outputs)
        for name, value in node.attrs.items():
            if isinstance(value, Graph):
                self._write_graph(value, proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g)
            elif isinstance(value, list) and value and isinstance(value[0], Graph):
                graphs = proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPHS).graphs
                for body in value:
                    self._write_graph(body, graphs.add())
            else:
                proto.attribute.append(make_attribute(name, value))

    def _write_outputs(self, graph: Graph, proto: onnx.GraphProto) -> None:
        """Give each output a node of its own: without one, ONNX Runtime returns wrong numbers from bodies."""
        returned = set()
        for position, value in enumerate(graph.outputs):
            source = self._name(value, graph)
            if graph is self.root:
                info = self.interface[position]
            else:
                own = value.producer and value.graph is graph and source not in returned
                info = self._describe(value, source if own else self.value_names.claim(f"{source}_out"))
            if info.name != source and info.name not in returned:
                proto.node.add(op_type="Identity", input=[source], output=[info.name])
            returned.add(info.name)
            proto.output.append(info)
