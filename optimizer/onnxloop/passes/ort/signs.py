"""A step subtracts in one operator where it negated and added in two.

a + Neg(b)   ->   a - b
"""

from onnxloop.analysis.steps import step_of
from onnxloop.graph.ir import Node
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context


def absorb_negation(node: Node, build: Builder, context: Context) -> None:
    if node.op != "Add" or node.domain or not step_of(node):
        return
    for a, b in (node.inputs, node.inputs[::-1]):
        if (negation := b.made_by("Neg")) and negation.graph is node.graph:
            node.replace_with(build.op("Sub", a, negation.inputs[0]))
            context.done(node, "subtracted instead of negating and adding")
            return
