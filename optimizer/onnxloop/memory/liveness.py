"""The one liveness analysis: what must outlive a node or a step, and until when.

It follows ONNX Runtime. A buffer is released after its last reader. A node with a body is one reader of all that the
body captures, and a body releases neither its inputs nor its captures.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from onnxloop.graph.ir import Graph, Node, Value, Weight
from onnxloop.graph.loop import Carry, Loop
from onnxloop.graph.order import ancestors, scope_user
from onnxloop.graph.symbolic import Dim, product
from onnxloop.ops.table import is_pure, operator_of

Key = TypeVar("Key", bound=Hashable)


class Span(NamedTuple):
    """The first and the last position at which something is in use."""

    first: int
    last: int


def spans(uses: Iterable[Iterable[Key]]) -> dict[Key, Span]:
    """`uses` lists what each position touches, in the order of execution."""
    found: dict[Key, Span] = {}
    for position, keys in enumerate(uses):
        for key in keys:
            found[key] = Span(found[key].first if key in found else position, position)
    return found


def lifetimes(graph: Graph, order: Sequence[Node]) -> dict[Value, Span]:
    """Of the values that the nodes make. The graph's outputs last until position `len(order)`."""
    found = spans([*([*node.reads(), *filter(None, node.outputs)] for node in order), graph.outputs])
    return {value: span for value, span in found.items() if value.producer and value.graph is graph}


def bytes_of(value: Value) -> Dim | None:
    return None if value.shape is None or value.dtype is None else product(value.shape) * value.dtype.itemsize


def reads_shape_only(node: Node) -> bool:
    return node.op in ("Shape", "Size") and not node.domain


@dataclass(frozen=True)
class Kept:
    """A value of the body that is stored for all steps."""

    element: Value
    stacked: Value
    readers: list[Node]  # what computes with it, past any layout operators; for a later loop, the nodes of its body
    returned: bool  # the model, or the loop around this one, returns it


@dataclass(frozen=True)
class Pinned:
    """A value from outside that cannot be released while the loop runs."""

    value: Value
    reason: str


@dataclass(frozen=True)
class LoopLiveness:
    transient: list[Value]  # dies within its step
    alternating: list[Carry]  # needs two slots: this step's and the next one's
    kept: list[Kept]
    pinned: list[Pinned]


def loop_liveness(loop: Loop) -> LoopLiveness:
    body = loop.body
    made = lifetimes(body, nodes := body.live_nodes())
    pinned = {
        value: "each step reads it" if _reads_data(value, loop) else "each step reads its shape"
        for value in body.captures()
    }
    pinned |= {carry.initial: "it is a first state, and inputs live until the loop ends" for carry in loop.carries}
    pinned |= {part.source: "each step reads one of its rows" for part in loop.slices}
    return LoopLiveness(
        transient=[value for value, span in made.items() if span.last < len(nodes)],
        alternating=loop.carries,
        kept=[Kept(element, stacked, *_readers(stacked)) for element, stacked in loop.stacks],
        pinned=[
            Pinned(value, reason)
            for value, reason in pinned.items()
            if not isinstance(value, Weight) and value.content is None
        ],
    )


def saved_for(forward: Graph, backward: Graph) -> dict[Value, list[Node]]:
    """The values of a forward body that a backward body needs, each with the nodes there that read it.

    `backward` may read the values of `forward` directly, as a draft. Nodes that its outputs do not need count for
    nothing. All that is not returned here can die within its forward step.
    """
    effects = [value for node in backward.live_nodes() if not is_pure(node) for value in node.outputs]
    needed = ancestors(backward, [*backward.outputs, *effects])
    saved: dict[Value, list[Node]] = {value: [] for value in backward.outputs if value.graph is forward}
    for node in backward.live_nodes():
        if not needed.isdisjoint(filter(None, node.outputs)):
            for value in dict.fromkeys(node.reads()):
                if value.graph is forward:
                    saved.setdefault(value, []).append(node)
    return saved


def users_inside(value: Value, holder: Node) -> list[Node | Graph]:
    """The users of `value` in the bodies of `holder`, at any depth."""
    return [user for user in value.users if user is not holder and _is_inside(user, holder)]


def _is_inside(user: Node | Graph, holder: Node) -> bool:
    scopes = (user.graph if isinstance(user, Node) else user).scopes()
    return holder.graph in scopes and scope_user(user, holder.graph) is holder


def _reads_data(value: Value, holder: Node) -> bool:
    return not all(isinstance(user, Node) and reads_shape_only(user) for user in users_inside(value, holder))


def _readers(stacked: Value) -> tuple[list[Node], bool]:
    readers: dict[Node, None] = {}
    seen, pending, returned = {stacked}, [stacked], False
    while pending:
        value = pending.pop()
        for user in value.users:
            following: list[Value] = []
            if isinstance(user, Graph):
                holder = user.parent
                if holder and holder.op == "If":
                    following = [new for old, new in zip(user.outputs, holder.outputs, strict=False) if old is value]
                elif holder and user not in stacked.graph.scopes():  # type: ignore[union-attr]
                    readers[holder] = None
                else:
                    returned = True
            elif isinstance(user, Loop) and (rows := [row for source, row in user.slices if source is value]):
                following = rows
            elif reads_shape_only(user):
                continue
            elif not user.bodies and operator_of(user).moves_data_only:
                following = [output for output in user.outputs if output and output not in seen]
            else:
                readers[user] = None
            seen.update(following)
            pending += following
    return list(readers), returned
