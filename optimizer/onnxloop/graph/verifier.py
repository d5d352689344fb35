"""Checks what every pass may assume of a graph, and must leave true."""

from collections.abc import Iterable

from onnxloop.graph.branch import branches_of, is_if
from onnxloop.graph.ir import TENSOR, Graph, Node, Value, Weight
from onnxloop.graph.loop import Loop
from onnxloop.graph.scalar import BOOL, INT64


class InvalidGraphError(Exception):
    """A fault in the pass that ran last."""


def verify(graph: Graph) -> None:
    """Raises InvalidGraphError at the first fault. `graph` may be a body, which then sees the graphs around it."""
    _Verifier(graph).run()


class _Verifier:
    def __init__(self, root: Graph):
        self.root, self.outer = root, set(root.scopes()[1:])
        self.defined: dict[Value, None] = {}
        self.visible: set[Value] = set()
        self.reads: dict[Node | Graph, set[Value]] = {}

    def run(self) -> None:
        self._graph(self.root)
        for value in self.defined:
            for user in value.users:
                if user not in self.reads:
                    raise InvalidGraphError(f"{value.name!r} lists the user {user}, which is not in the graph")
                if value not in self.reads[user]:
                    raise InvalidGraphError(f"{value.name!r} lists the user {user}, which does not read it")

    def _graph(self, graph: Graph) -> None:
        local = [*graph.inputs, *(value for value in graph.spare if not isinstance(value, Weight))]
        for value in local:
            if value.owner is not graph or value.producer:
                raise InvalidGraphError(f"{value.name!r} is an input of {graph}, but is linked to another definition")
            self._define(value, graph)
        for node in graph.live_nodes():
            self._node(node)
            local += node.outputs
        self._read(graph, graph.outputs)
        if not all(graph.outputs):
            raise InvalidGraphError(f"an output of {graph} is absent")
        self.visible.difference_update(local)

    def _node(self, node: Node) -> None:
        self._read(node, node.inputs)
        for body in node.bodies:
            if body.parent is not node:
                raise InvalidGraphError(f"{body} is a body of {node}, but its parent is {body.parent}")
            self._graph(body)
        for value in filter(None, node.outputs):
            if value.producer is not node:
                raise InvalidGraphError(f"{value.name!r} is an output of {node}, but its producer is {value.producer}")
            self._define(value, node)
        if isinstance(node, Loop):
            _verify_loop(node)
        elif is_if(node):
            _verify_if(node)

    def _define(self, value: Value, place: Node | Graph) -> None:
        if value in self.defined or isinstance(value, Weight):
            raise InvalidGraphError(f"{place} defines {value.name!r}, which has a definition already")
        self.defined[value] = None
        self.visible.add(value)

    def _read(self, user: Node | Graph, values: Iterable[Value]) -> None:
        if user in self.reads:
            raise InvalidGraphError(f"{user} stands in the graph twice")
        self.reads[user] = set(values)
        for value in filter(None, values):
            if user not in value.users:
                raise InvalidGraphError(f"{user} reads {value.name!r}, but is not among its users")
            if value not in self.visible and not isinstance(value, Weight) and value.graph not in self.outer:
                raise InvalidGraphError(f"{user} reads {value.name!r}, {_why_unseen(value, user)}")


def _why_unseen(value: Value, user: Node | Graph) -> str:
    home = value.graph
    if home is None or not value.exists or (value.producer and value.producer not in home.nodes):
        return "which nothing defines"
    if home in (user.graph if isinstance(user, Node) else user).scopes():
        return f"before {value.producer} defines it"
    return f"which belongs to {home} and is out of scope"


def _verify_if(node: Node) -> None:
    for branch in branches_of(node):
        if branch.inputs or len(branch.outputs) != len(node.outputs):
            counts = f"takes {len(branch.inputs)} and returns {len(branch.outputs)}"
            raise InvalidGraphError(f"{node} has {len(node.outputs)} outputs, but its branch {counts}")
    for pair in zip(*(branch.outputs for branch in branches_of(node)), strict=True):
        _require_one_type(node, *pair)


def _verify_loop(loop: Loop) -> None:
    if not loop.operands_pair_up:
        raise InvalidGraphError(f"the operands of {loop} do not pair up with those of its body")
    for role, value, dtype in [
        ("limit", loop.limit, INT64),
        ("condition", loop.condition, BOOL),
        ("continuation condition", loop.proceed, BOOL),
    ]:
        if not value or value.shape not in (None, ()) or (value.dtype is not None and value.dtype != dtype):
            raise InvalidGraphError(f"the {role} of {loop}, {value.name!r}, is not a scalar of type {dtype}")
    if loop.slices and not loop.counted:
        raise InvalidGraphError(f"{loop} has slices, but may stop early")
    for source, _ in loop.slices:
        if source.shape == ():
            raise InvalidGraphError(f"{loop} slices the scalar {source.name!r}")
    for tied in [*loop.carries, *loop.slices, *loop.stacks]:
        _require_one_type(loop, *tied)


def _require_one_type(node: Node, *values: Value) -> None:
    """Of those that are proven tensors: a carry may start as an optional."""
    known = {value.dtype: value for value in values if value.dtype is not None and value.type == TENSOR}
    if len(known) > 1:
        found = " and ".join(f"{value.name!r} is {dtype}" for dtype, value in known.items())
        raise InvalidGraphError(f"{node} ties values of different types: {found}")
