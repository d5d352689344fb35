"""Appends nodes to a graph, and infers them as it goes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.ops.emitter import Emitter
from onnxloop.ops.infer import infer

Branch = Callable[["Builder"], Sequence[Value]]


class Builder(Emitter):
    def add(self, node: Node) -> Node:
        self.graph.append(node)
        node.stale = True
        infer(node)
        return node

    def choose(self, condition: Value, if_true: Branch, if_false: Branch) -> list[Value]:
        """An If whose branches two functions build."""
        branches = {name: Graph(self.opset, name=name) for name in ("then_branch", "else_branch")}
        node = Node("If", [condition], attrs=dict(branches))
        node.graph = self.graph
        for branch, fill in zip(node.bodies, (if_true, if_false), strict=True):
            branch.set_outputs(fill(Builder(branch)))
        node.set_outputs(Value("chosen") for _ in node.bodies[0].outputs)
        return self.add(node).outputs
