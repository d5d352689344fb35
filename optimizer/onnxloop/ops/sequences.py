"""Sequence operators. Inference follows their dtype; `passes.sequences` turns them into tensors."""

from onnxloop.graph.ir import Node
from onnxloop.ops.table import Operator, register


@register("SequenceEmpty", "SequenceConstruct", "SequenceLength")
class Infallible(Operator):
    moves_data_only = True

    def can_fail(self, node: Node) -> bool:
        return False
