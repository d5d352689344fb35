"""A recurrent operator that cuDNN does not take would run on the CPU. As a loop, it stays on the device.

RNN(x, W, R, h0; Relu)   ->   loop(slice x @ W) { h = Relu(row + h @ R); stack h }
"""

from onnxloop.graph.ir import Node
from onnxloop.ops.builder import Builder
from onnxloop.ops.recurrent import PEEPHOLES, is_cell
from onnxloop.ops.table import UnknownError
from onnxloop.passes.recurrences.cell_loops import replace_by_loops
from onnxloop.passes.rewriting import Context
from onnxloop.provider.table import cudnn_refusal


def expand_cell(node: Node, build: Builder, context: Context) -> None:
    if not is_cell(node):
        return
    if len(node.inputs) > PEEPHOLES and not node.inputs[PEEPHOLES]:  # the provider only counts the inputs
        node.set_inputs(node.inputs[:PEEPHOLES])
        context.done(node, "dropped an empty input that hid an LSTM from cuDNN")
    if not (refusal := cudnn_refusal(node.op, node.attrs, len(node.inputs) > PEEPHOLES)):
        return
    try:
        replace_by_loops(node, build)
    except UnknownError as reason:
        context.declined(node, f"{refusal}, so it runs on the CPU: {reason}")
        return
    context.done(node, f"made a loop of {node}, since {refusal}")
