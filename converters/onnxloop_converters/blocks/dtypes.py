"""Operators on types for which ONNX Runtime has no kernel, expressed with those that it has."""

from collections.abc import Callable
from functools import cache

import numpy as np
import onnx
from onnx import helper

from onnxloop.graph.ir import TENSOR, Node, Value
from onnxloop.graph.save import make_attribute
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context
from onnxloop_converters.blocks.formulas import FORMULAS
from onnxloop_converters.blocks.loading import load_error

# Types that hold every value of another, cheapest first. Only int64 to float64 rounds, above 2^53.
_WIDER = {
    "bool": "int32 int64 float32",
    **dict.fromkeys(["int8", "uint8", "int16", "uint16"], "int32 int64 float32"),
    **dict.fromkeys(["int32", "uint32"], "int64 float64"),
    "int64": "float64",
    **dict.fromkeys(["float16", "bfloat16"], "float32"),
}
DTypes = list[np.dtype | None]


def use_existing_kernels(node: Node, build: Builder, context: Context) -> None:
    dtypes: DTypes = [value.dtype for value in node.inputs]
    plain = all(value.type == TENSOR and value.dtype is not None for value in node.inputs if value)
    if node.bodies or node.domain or not plain or _runs(node, dtypes):
        return
    formula: Callable[[Builder, Node], Value] | None = FORMULAS.get(node.op)
    schema = onnx.defs.get_schema(node.op, build.opset)
    kinds = [schema.inputs[min(k, len(schema.inputs) - 1)].type_str for k in range(len(dtypes))]
    for kind, narrow in dict(zip(kinds, dtypes, strict=True)).items():
        for name in _WIDER.get(str(narrow), "").split() if not (formula and narrow == np.int64) else ():
            wider = [np.dtype(name) if other == kind and old else old for other, old in zip(kinds, dtypes, strict=True)]
            if _runs(node, wider):
                inputs = [x and build.cast(x, dtype) for x, dtype in zip(node.inputs, wider, strict=True)]
                results = enumerate(build.like(node, inputs))
                widened = [schema.outputs[min(k, len(schema.outputs) - 1)].type_str for k in range(len(node.outputs))]
                node.replace_with(*(build.cast(y, narrow) if y and widened[k] == kind else y for k, y in results))
                context.done(node, "computed in a wider type")
                return
    if formula and node.inputs[0].dtype != np.float32:
        node.replace_with(formula(build, node))
        context.done(node, "spelled out")


def _runs(node: Node, dtypes: DTypes) -> bool:
    """Whether a model of this node alone loads."""
    if all(dtype is None or dtype == np.float32 for dtype in dtypes):
        return True
    inputs = [f"x{position}" if value else "" for position, value in enumerate(node.inputs)]
    outputs = [f"y{position}" if value else "" for position, value in enumerate(node.outputs)]
    model = onnx.ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", node.graph.opset)])
    attributes = [make_attribute(name, value) for name, value in node.attrs.items()]
    model.graph.node.add(op_type=node.op, input=inputs, output=outputs, attribute=attributes)
    for name, dtype in zip(inputs, dtypes, strict=True):
        if dtype is not None:
            model.graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs if name)
    return _loads(model.SerializeToString())


@cache
def _loads(model: bytes) -> bool:
    return load_error(model) is None
