"""From a ModelProto to a graph that passes can work on, and back."""

import numpy as np
import onnx
import onnx.inliner

from onnxloop.graph.ir import Constant, Graph, Node, Value
from onnxloop.graph.load import Model, load, standard_opset
from onnxloop.graph.protos import nested_nodes
from onnxloop.graph.save import save
from onnxloop.ops.infer import declare_inputs
from onnxloop.passes.loops.raise_loops import name_loops, raise_loops
from onnxloop.passes.ort.lower_loops import lower_loops
from onnxloop.passes.rewriting import Context
from onnxloop.passes.versions.assumptions import Assumptions, merged, promised

KERNEL_DOMAIN = "onnxloop"
OLDEST_OPSET = 11  # the first with Range, sequences and negative axes, which the rewrites need
_NOTHING = Assumptions()


def prepare(
    proto: onnx.ModelProto, context: Context, assumed: Assumptions = _NOTHING, open_kernels: bool = True
) -> Model | None:
    """None if the model's opset is too old and cannot be raised."""
    inlined = _inline_loop_functions(proto, open_kernels)
    recent = inlined if standard_opset(inlined) >= OLDEST_OPSET else raise_opset(inlined)
    if recent is None:
        return None
    model = load(recent)
    declare_inputs(model.graph, merged([*promised(proto), *assumed.equal]), assumed.small)
    _read_literals(model.graph)
    name_loops(model.graph)
    raise_loops(model.graph, context)
    return model


def finish(model: Model, device: str = "cpu") -> onnx.ModelProto:
    lower_loops(model.graph, device)
    return save(model)


def _read_literals(graph: Graph) -> None:
    """Constant nodes become what initializers are, so that inference sees through them."""
    for node in [node for node in graph.walk() if node.op == "Constant" and not node.domain]:
        if (literal := _literal(node)) is not None:
            node.replace_with(literal)


def _literal(node: Node) -> Value | None:
    ((kind, value),) = node.attrs.items()
    if kind == "value":
        return type(value)(value.source, node.output.name)
    if kind in ("value_int", "value_ints", "value_float", "value_floats") and not isinstance(
        value, onnx.AttributeProto
    ):
        return Constant(np.array(value, np.int64 if "int" in kind else np.float32), node.output.name)
    return None


def _inline_loop_functions(proto: onnx.ModelProto, open_kernels: bool) -> onnx.ModelProto:
    """Inline the functions that hold control flow or are called from it. The others stay as they are."""
    functions = {(function.domain, function.name): function for function in proto.functions}
    calls: dict[tuple[str, str], set[tuple[str, str]]] = {}
    with_bodies, in_bodies = set(), set()
    for key, nodes in [(("", ""), proto.graph.node), *((key, function.node) for key, function in functions.items())]:
        pending = [(node, False) for node in nodes] if functions else []
        calls[key] = set()
        while pending:
            node, nested = pending.pop()
            if (callee := (node.domain, node.op_type)) in functions:
                calls[key].add(callee)
                in_bodies |= {callee} if nested else set()
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    with_bodies.add(key)
                    pending += [(inner, True) for inner in attribute.g.node]
    for _ in functions:
        with_bodies |= {key for key, callees in calls.items() if callees & with_bodies}
        in_bodies |= {callee for key in in_bodies for callee in calls[key]}
    ours = {key for key in functions if key[0] == KERNEL_DOMAIN}
    wanted = (with_bodies | in_bodies) & functions.keys()
    chosen = sorted(wanted | ours if open_kernels else wanted - ours)
    return onnx.inliner.inline_selected_functions(proto, chosen) if chosen else proto


def raise_opset(proto: onnx.ModelProto, opset: int = OLDEST_OPSET) -> onnx.ModelProto | None:
    if standard_opset(proto) < 9 and any(node.op_type == "Scan" for node in nested_nodes(proto.graph.node)):
        return None  # that Scan has a batch axis, which ONNX's converter would take for the steps
    try:
        converted = onnx.version_converter.convert_version(proto, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return None
    raised = onnx.ModelProto()  # the converter drops metadata, so take only what it has to change
    raised.CopyFrom(proto)
    del raised.opset_import[:], raised.graph.node[:], raised.graph.initializer[:]
    raised.opset_import.extend(converted.opset_import)
    raised.graph.node.extend(converted.graph.node)
    raised.graph.initializer.extend(converted.graph.initializer)
    raised.ir_version = max(proto.ir_version, 4)
    if proto.ir_version < 4:  # weights were listed as inputs, which would now make them overridable
        weights = {tensor.name for tensor in proto.graph.initializer}
        raised.graph.ClearField("input")
        raised.graph.input.extend(info for info in proto.graph.input if info.name not in weights)
    return raised
