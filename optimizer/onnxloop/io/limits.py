"""Refuses, before any work is done, a model that is too deep, too long or too new."""

from collections.abc import Iterable

import onnx
from onnx import ModelProto, NodeProto

from onnxloop.errors import OnnxloopError
from onnxloop.graph.protos import subgraphs
from onnxloop.io.loading import load_error

MOST_DEPTH = 24  # of bodies and function calls within each other
MOST_NODES = 1_000_000  # at every depth, with each function counted once for each call
_READABLE_DEPTH = 30
TOO_DEEP = f"the model nests bodies and functions more than {MOST_DEPTH} deep, which is the limit"

# Every supported ONNX Runtime takes these, so only a newer model pays for asking it.
_SURE_IR_VERSION, _SURE_OPSETS = 11, {"": 23, "ai.onnx": 23, "ai.onnx.ml": 5}


def require_within_limits(model: ModelProto) -> None:
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    measured: dict[tuple[object, int], int] = {}

    def count(nodes: Iterable[NodeProto], depth: int) -> int:
        if depth > MOST_DEPTH:
            raise OnnxloopError(TOO_DEEP)
        total = 0
        for node in nodes:
            total += 1 + sum(count(graph.node, depth + 1) for graph in subgraphs(node))
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                if (key, depth) not in measured:
                    measured[key, depth] = count(functions[key].node, depth + 1)
                total += measured[key, depth]
            if total > MOST_NODES:
                raise OnnxloopError(f"the model has more than {MOST_NODES:,} nodes, which is the limit")
        return total

    count(model.graph.node, 0)
    _require_known_versions(model)


def require_readable(result: ModelProto) -> None:
    """Rewrites put some loops inside an If, so a result can be deeper than its original."""

    def depth(nodes: Iterable[NodeProto]) -> int:
        return max((1 + depth(graph.node) for node in nodes for graph in subgraphs(node)), default=0)

    if max(depth(holder.node) for holder in (result.graph, *result.functions)) > _READABLE_DEPTH:
        raise OnnxloopError(f"the result would nest more than {_READABLE_DEPTH} deep, which is all that protobuf reads")


def _require_known_versions(model: ModelProto) -> None:
    for entry in model.opset_import:
        sure = _SURE_OPSETS.get(entry.domain, entry.version)
        if entry.version > sure and not _runtime_takes(_SURE_IR_VERSION, entry.domain, entry.version):
            newest = sure
            while newest + 1 < entry.version and _runtime_takes(_SURE_IR_VERSION, entry.domain, newest + 1):
                newest += 1
            raise OnnxloopError(
                f"the model uses {entry.domain or 'ai.onnx'} opset {entry.version}, and the installed ONNX Runtime"
                f" stops at {newest}: export it at an older opset, or upgrade ONNX Runtime"
            )
    if model.ir_version > _SURE_IR_VERSION and not _runtime_takes(model.ir_version, "", _SURE_OPSETS[""]):
        raise OnnxloopError(
            f"the model has IR version {model.ir_version}, which is newer than the installed ONNX Runtime takes"
        )


def _runtime_takes(ir_version: int, domain: str, opset: int) -> bool:
    value = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [])
    empty = ModelProto(ir_version=ir_version, graph=onnx.GraphProto(input=[value], output=[value]))
    empty.opset_import.add(domain=domain, version=opset)
    return load_error(empty.SerializeToString()) is None
