"""An If whose condition is known is replaced by the branch that it takes.

If(Shape(x[B,512])[1] == 512) { a } else { b }   ->   a
"""

from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context


def take_known_branch(node: Node, build: Builder, context: Context) -> None:
    if is_if(node) and (verdict := node.inputs[0].item) in (0, 1):
        node.replace_with(*inline(branches_of(node)[verdict == 0], build))
        context.done(node, "decided an If")


def is_if(node: Node) -> bool:
    return node.op == "If" and not node.domain


def branches_of(node: Node) -> list[Graph]:
    return [node.attrs["then_branch"], node.attrs["else_branch"]]


def inline(branch: Graph, build: Builder) -> list[Value]:
    """Move the nodes of a branch to the builder's graph, and return the branch's outputs."""
    for node in branch.live_nodes():
        build.add(node)
    return branch.outputs
