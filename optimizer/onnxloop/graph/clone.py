"""Copies of nodes, bodies included."""

from collections.abc import Callable
from typing import Any

from onnxloop.graph.ir import Constant, Graph, Node, Value
from onnxloop.graph.loop import Carry, Loop, Slice, Stack


def _untyped(value: Value) -> Value:
    return Value(value.name, value.declared)


def typed_like(value: Value) -> Value:
    """A new value with the same proven type, for a graph that is not inferred again."""
    copy = _untyped(value)
    copy.dtype, copy.shape, copy.type, copy.inferred = value.dtype, value.shape, value.type, True
    return copy


def clone(node: Node, mapping: dict[Value, Value], like: Callable[[Value], Value] = _untyped) -> Node:
    """A copy that is in no graph yet. It reads `mapping[value]` where there is one, and adds its own values there.

    `like` makes those. By default they have no facts, since they are inferred where the copy is placed.
    """

    def read(value: Value) -> Value:
        return mapping.get(value, value)

    def define(value: Value) -> Value:
        if not value or isinstance(value, Constant):
            return value
        mapping[value] = like(value)
        return mapping[value]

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
            body.append(clone(inner, mapping, like))
        body.set_outputs(map(read, source.outputs))
        return body

    if not isinstance(node, Loop):
        attrs = {name: copy_attribute(attribute) for name, attribute in node.attrs.items()}
        copy = type(node)(node.op, map(read, node.inputs), map(define, node.outputs), attrs, node.name, node.domain)
    else:
        copy = loop = Loop(read(node.limit), Graph(node.body.opset, name=node.body.name), node.name)
        mapping |= {node.index: loop.index, node.count: loop.count}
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
