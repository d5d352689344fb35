"""An If whose condition is known is replaced by the branch that it takes.

If(Shape(x[B,512])[1] == 512) { a } else { b }   ->   a
"""

from onnxloop.graph.branch import branches_of, is_if
from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context


def take_known_branch(node: Node, build: Builder, context: Context) -> None:
    if is_if(node) and (verdict := node.inputs[0].item) in (0, 1):
        node.replace_with(*inline(branches_of(node)[verdict == 0], build))
        context.done(node, "decided an If")


def inline(branch: Graph, build: Builder) -> list[Value]:
    """Move the nodes of a branch to the builder's graph, and return the branch's outputs."""
    for node in branch.live_nodes():
        build.add(node)
    return branch.outputs
