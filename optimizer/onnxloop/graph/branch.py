"""The view of an If."""

from onnxloop.graph.ir import Graph, Node


def is_if(node: Node) -> bool:
    return node.op == "If" and not node.domain


def branches_of(node: Node) -> list[Graph]:
    return [node.attrs["then_branch"], node.attrs["else_branch"]]
