"""The order in which ONNX Runtime runs a graph, and the file order that steers it to the lowest peak.

By default it walks depth first from the nodes that feed no other. Where it has a choice, it takes the node that comes
last in the file, so a file's order decides nothing but those choices.
"""

from collections.abc import Callable, Sequence
from typing import Any

from onnxloop.graph.ir import Graph, Node, Value


def default_order(graph: Graph) -> list[Node]:
    nodes = graph.live_nodes()
    place = {node: position for position, node in enumerate(nodes)}
    return _depth_first(_producers(nodes), lambda node: -place[node])


def frugal_order(graph: Graph, bytes_of: Callable[[Value], int]) -> list[Node]:
    """A file order under which, of a node's producers, the one that gives back the most memory runs first."""
    producers = _producers(graph.live_nodes())
    kept = {node: sum(map(bytes_of, filter(None, node.outputs))) for node in producers}
    returned: dict[Node, int] = {}  # what running the node and all before it needs beyond its results
    for node, sources in producers.items():
        held = peak = 0
        for source in sorted(sources, key=lambda source: -returned[source]):
            peak = max(peak, held + kept[source] + returned[source])
            held += kept[source]
        returned[node] = max(peak - kept[node], held)
    return _depth_first(producers, returned.__getitem__)


def _producers(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    present = set(nodes)
    return {
        node: list(dict.fromkeys(value.producer for value in node.reads() if value.producer in present))
        for node in nodes
    }


def _depth_first(producers: dict[Node, list[Node]], rank: Callable[[Node], Any]) -> list[Node]:
    """Each node after its producers, which are visited from the lowest rank up."""
    feeding = {source for sources in producers.values() for source in sources}
    pending = [(node, False) for node in sorted(producers, key=rank, reverse=True) if node not in feeding]
    order, seen = [], set()
    while pending:
        node, ready = pending.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((source, False) for source in sorted(producers[node], key=rank, reverse=True))]
    return order
