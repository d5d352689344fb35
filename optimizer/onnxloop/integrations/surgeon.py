"""Between a caller's own graphsurgeon graph and a model that the passes take."""

import onnx
import onnx_graphsurgeon as gs

from onnxloop.errors import OnnxloopError, one_line
from onnxloop.graph.load import load
from onnxloop.graph.save import save

_OLDEST_IR = 8  # the first with functions


def model_of(graph: gs.Graph) -> onnx.ModelProto:
    try:
        model = gs.export_onnx(graph)
    except gs.OnnxGraphSurgeonException as error:
        raise OnnxloopError(f"graphsurgeon cannot export the graph: {one_line(error)}") from error
    if graph.ir_version is None:  # the default is the newest, which ONNX Runtime may not read yet
        model.ir_version = max(_OLDEST_IR, onnx.helper.find_min_ir_version_for(model.opset_import, True))
    return save(load(model))  # in order, which a graph under edit need not be


def refill(graph: gs.Graph, model: onnx.ModelProto) -> None:
    """Give `graph` the nodes of `model`, joined to the input and output tensors that the caller holds."""
    fresh = gs.import_onnx(model)
    held = {tensor.name: tensor for tensor in [*graph.inputs, *graph.outputs] if isinstance(tensor, gs.Variable)}
    for node in _nested_nodes(graph):
        node.inputs.clear()
        node.outputs.clear()
    for node in _nested_nodes(fresh):
        for tensors in (node.inputs, node.outputs):
            for position, tensor in enumerate(tensors):
                if tensor.name in held:
                    tensors[position] = held[tensor.name]
    for tensor in fresh.inputs:  # `shape` may have narrowed it
        held[tensor.name].shape = tensor.shape
    graph.inputs = [held[tensor.name] for tensor in fresh.inputs]
    graph.outputs = [held.get(tensor.name, tensor) for tensor in fresh.outputs]
    graph.nodes, graph.functions = fresh.nodes, fresh.functions
    graph.opset, graph.import_domains, graph.ir_version = fresh.opset, fresh.import_domains, fresh.ir_version


def _nested_nodes(graph: gs.Graph) -> list[gs.Node]:
    return [node for scope in (graph, *graph.subgraphs(recursive=True)) for node in scope.nodes]
