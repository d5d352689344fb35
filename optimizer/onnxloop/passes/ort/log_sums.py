"""ONNX Runtime computes ReduceLogSumExp one element at a time; its parts are vectorized.

loop { ReduceLogSumExp(x) }   ->   loop { m = Clip(ReduceMax(x)); Log(ReduceSum(Exp(x - m))) + m }

For a small x the one operator is faster. Where only the run can tell, an If chooses between the two loops.
"""

from functools import partial

import numpy as np

from onnxloop.analysis.machine import RUNTIME
from onnxloop.analysis.steps import reduced_axes
from onnxloop.graph.clone import clone
from onnxloop.graph.ir import Node, Value, constant
from onnxloop.graph.loop import Loop
from onnxloop.graph.scalar import FLOAT32
from onnxloop.graph.symbolic import at_most, product
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context, settle


def expand_log_sums(loop: Loop, build: Builder, context: Context) -> None:
    if not (sums := _log_sums(loop)):
        return
    size = product(sums[0].inputs[0].shape)
    if at_most(RUNTIME.small_elements + 1, size) or not build.sees(size) or context.settings.small:
        _expand(loop)
    else:
        large = build.op("Greater", build.size(size), constant(RUNTIME.small_elements))
        used = [value for value in loop.outputs if value.users] or loop.outputs
        results = build.choose(large, partial(_copy, loop, used, True), partial(_copy, loop, used, False))
        for value, result in zip(used, results, strict=True):
            value.replace_with(result)
        loop.remove()
    context.done(loop, "spelled out ReduceLogSumExp")


def _log_sums(loop: Loop) -> list[Node]:
    return [
        node
        for node in loop.body.live_nodes()
        if (node.domain, node.op) == ("", "ReduceLogSumExp")
        and node.output.dtype == FLOAT32
        and reduced_axes(node)
        and not at_most(product(node.inputs[0].shape), RUNTIME.small_elements)
    ]


def _copy(loop: Loop, used: list[Value], expanded: bool, build: Builder) -> list[Value]:
    twins: dict[Value, Value] = {}
    copy = build.add(clone(loop, twins))
    assert isinstance(copy, Loop)
    if expanded:
        _expand(copy)
    return [twins[value] for value in used]


def _expand(loop: Loop) -> None:
    build, limits = Builder(loop.body), np.finfo(FLOAT32)
    for node in _log_sums(loop):
        x, axes = node.inputs[0], reduced_axes(node)
        largest = build.reduce("ReduceMax", x, axes, keepdims=1)
        # A finite shift keeps rows that hold an infinity from becoming NaN.
        shift = build.op("Clip", largest, constant(limits.min, FLOAT32), constant(limits.max, FLOAT32))
        total = build.reduce("ReduceSum", build.op("Exp", build.op("Sub", x, shift)), axes, keepdims=1)
        result = build.op("Add", build.op("Log", total), shift)
        node.replace_with(result if node.attrs.get("keepdims", 1) else build.squeeze(result, axes))
    settle(loop)
