"""Walks over a model as it is stored, for the layers that work before and after the graph layer."""

from collections.abc import Iterable, Iterator

import onnx
from google.protobuf.message import EncodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

GENERAL = "onnxloop.general"  # the name of a branch that only unusual inputs take
RANDOM = frozenset(
    {"Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def usual_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """At every depth, but not in a general branch."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from usual_nodes(graph.node) if graph.name != GENERAL else ()


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def nested_graphs(graph: GraphProto) -> list[GraphProto]:
    return [graph, *(inner for node in nested_nodes(graph.node) for inner in subgraphs(node))]


def stored_tensors(model: ModelProto) -> Iterator[TensorProto]:
    yield from _initializers(model.graph)
    for owner in (model.graph.node, *(function.node for function in model.functions)):
        for node in nested_nodes(owner):
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                elif attribute.HasField("sparse_tensor"):
                    yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
                yield from attribute.tensors
            for graph in subgraphs(node):
                yield from _initializers(graph)


def _initializers(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)


def names_read(node: NodeProto) -> set[str]:
    """A node's inputs and what its subgraphs capture."""
    names = set(node.input)
    for graph in subgraphs(node):
        inner = {value.name for value in graph.output}.union(*map(names_read, graph.node))
        names |= inner - names_defined(graph)
    return names - {""}


def names_defined(graph: GraphProto) -> set[str]:
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return names.union(*(node.output for node in graph.node))


def nodes_behind(graph: GraphProto, outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes that `outputs` depend on, in the graph's order."""
    wanted, nodes = set(outputs), []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            nodes.append(node)
            wanted |= names_read(node)
    return nodes[::-1]


def name_nodes(model: ModelProto) -> None:
    """Name each node that has no name after its first output, which is what reports call it anyway.

    ONNX Runtime before 1.22 names a fused node after one that it replaces, and then refuses two that are equal.
    """
    for owner in (model.graph, *model.functions):
        nodes = list(nested_nodes(owner.node))
        taken = {"", *(node.name for node in nodes)}
        for position, node in enumerate(nodes):
            if not node.name:
                name = next(filter(None, node.output), "")
                while name in taken:
                    name += f"_{position}"
                node.name = name
                taken.add(name)


def dims_of(kind: onnx.TypeProto) -> list[int | str | None] | None:
    """A tensor type's sizes and symbols, with None for an unnamed dimension or an unknown rank."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in kind.tensor_type.shape.dim
    ]


def names_of(values: Iterable[ValueInfoProto | TensorProto]) -> list[str]:
    return [value.name for value in values]


def fits_one_file(model: ModelProto) -> bool:
    try:
        return model.ByteSize() < onnx.checker.MAXIMUM_PROTOBUF
    except EncodeError:
        return False


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy
