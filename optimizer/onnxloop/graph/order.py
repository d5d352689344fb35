"""Walks over the nodes of one graph, none of them recursive."""

import heapq
from collections.abc import Callable, Iterable

from onnxloop.errors import OnnxloopError
from onnxloop.graph.ir import Graph, Node, Value


def sort_nodes(graph: Graph) -> None:
    """Put producers before readers, changing the present order as little as possible."""
    nodes = list(dict.fromkeys(graph.live_nodes()))
    place = {node: position for position, node in enumerate(nodes)}
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    for position, node in enumerate(nodes):
        for value in node.reads():
            if value.producer in place:
                readers[place[value.producer]].append(position)
                waiting[position] += 1
    ready = [position for position, count in enumerate(waiting) if not count]
    graph.nodes = []
    while ready:
        position = heapq.heappop(ready)
        graph.nodes.append(nodes[position])
        for reader in readers[position]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if stuck := [node for node, count in zip(nodes, waiting, strict=True) if count]:
        raise OnnxloopError(f"the graph has a cycle that reaches {stuck[0]}")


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
