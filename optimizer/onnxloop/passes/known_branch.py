"""An If whose condition is known is replaced by the branch that it takes."""

from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context


def take_known_branch(node: Node, build: Builder, context: Context) -> None:
    if node.op == "If" and not node.domain and (verdict := node.inputs[0].item) in (0, 1):
        node.replace_with(*inline(node.attrs["then_branch" if verdict else "else_branch"], build))
        context.done(node, "decided an If")


def inline(branch: Graph, build: Builder) -> list[Value]:
    """Move the nodes of a branch to the builder's graph, and return the branch's outputs."""
    for node in branch.live_nodes():
        build.add(node)
    return branch.outputs
