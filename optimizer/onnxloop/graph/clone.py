"""Copies of nodes, bodies included."""

from typing import Any

from onnxloop.graph.ir import Constant, Graph, Node, Value
from onnxloop.graph.loop import Carry, Loop, Slice, Stack


def clone(node: Node, twins: dict[Value, Value]) -> Node:
    """A copy that is in no graph yet. It reads `twins[value]` where there is one, and adds its own values there."""

    def read(value: Value) -> Value:
        return twins.get(value, value)

    def define(value: Value) -> Value:
        if value and not isinstance(value, Constant):
            twins[value] = Value(value.name, value.declared)
        return read(value)

    def copy_attribute(attribute: Any) -> Any:
        if isinstance(attribute, list):
            return [copy_attribute(item) for item in attribute]
        if not isinstance(attribute, Graph):
            return attribute
        body = Graph(attribute.opset, map(define, attribute.inputs), attribute.name)
        body.spare = [define(value) for value in attribute.spare]
        return fill(body, attribute)

    def fill(body: Graph, source: Graph) -> Graph:
        body.notes = source.notes
        for value in body.spare:
            value.owner = None if isinstance(value, Constant) else body
        for inner in source.live_nodes():
            body.append(clone(inner, twins))
        body.set_outputs(map(read, source.outputs))
        return body

    if not isinstance(node, Loop):
        attrs = {name: copy_attribute(attribute) for name, attribute in node.attrs.items()}
        copy = type(node)(node.op, map(read, node.inputs), map(define, node.outputs), attrs, node.name, node.domain)
    else:
        copy = loop = Loop(read(node.limit), Graph(node.body.opset, name=node.body.name), node.name)
        twins |= {node.index: loop.index, node.count: loop.count}
        for value in node.body.inputs[1:] + node.outputs[1:]:
            define(value)
        loop.body.spare = [define(value) for value in node.body.spare]
        fill(loop.body, node.body)
        loop.update(
            condition=read(node.condition),
            carries=[Carry(*map(read, carry)) for carry in node.carries],
            slices=[Slice(*map(read, part)) for part in node.slices],
            stacks=[Stack(*map(read, stack)) for stack in node.stacks],
        )
    copy.notes = node.notes
    return copy
