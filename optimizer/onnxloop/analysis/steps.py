"""What the rewrites of a single step ask about it."""

from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.ops.table import listed, succeeds


def step_of(node: Node) -> Loop | None:
    """The loop whose body holds the node directly."""
    return node.graph.parent if isinstance(node.graph.parent, Loop) else None


def is_free(loop: Loop, value: Value) -> bool:
    """Whether work on `value` alone will leave the loop: it is invariant or a sliced input."""
    return value.graph is not loop.body or any(value is part.element for part in loop.slices)


def only_reader(value: Value) -> Node | None:
    """The one user of `value`, if that is a node in the same graph."""
    if len(value.users) != 1:
        return None
    (user,) = value.users
    return user if isinstance(user, Node) and user.graph is value.graph and not user.domain else None


def reduced_axes(node: Node) -> list[int]:
    """The axes that a reduction names; none if it names none or they are unknown."""
    if not node.inputs[0].shape or not succeeds(lambda node: listed(node, "axes", 1), node):
        return []
    return [axis % node.inputs[0].rank for axis in listed(node, "axes", 1) or ()]
