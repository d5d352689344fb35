"""Walks over the nodes of one graph, none of them recursive."""

from collections.abc import Callable, Iterable

from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.graph.surgery import sorted_nodes


def sort_nodes(graph: Graph) -> None:
    """Put producers before readers, changing the present order as little as possible."""
    graph.nodes = sorted_nodes(graph)


def ancestors(
    graph: Graph, roots: Iterable[Value], also: Callable[[Value], Iterable[Value]] = lambda _: ()
) -> set[Value]:
    """`roots` and all that they depend on in `graph`; `also` adds dependences, such as a carry's on its next value."""
    found: set[Value] = set()
    expanded: set[Node] = set()
    pending = list(roots)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += also(value)
            if (node := value.producer) and node.graph is graph and node not in expanded:
                expanded.add(node)
                pending += node.reads()
    return found


def descendants(graph: Graph, roots: Iterable[Value]) -> set[Value]:
    """`roots` and all in `graph` that depends on them."""
    found = set(roots)
    for node in graph.live_nodes():
        if not found.isdisjoint(node.reads()):
            found.update(filter(None, node.outputs))
    return found


def scope_user(user: Node | Graph, graph: Graph) -> Node | Graph:
    """The node of `graph` that is, or holds, `user`; or `graph` itself for its outputs."""
    while user is not graph:
        if isinstance(user, Node) and user.graph is graph:
            break
        outer = user.graph if isinstance(user, Node) else user.parent
        assert outer is not None
        user = outer
    return user
