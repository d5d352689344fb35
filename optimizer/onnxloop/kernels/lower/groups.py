"""Finds fusion groups: maximal runs of nodes that one kernel can replace without creating a cycle."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial

from onnxloop.analysis.machine import ANY_CPU
from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.graph.loop import Loop, enclosing_loop
from onnxloop.graph.symbolic import as_atom, at_most, estimate, product, symbols
from onnxloop.kernels.cost import CompileTime, CostModel
from onnxloop.kernels.lower.obstacles import (
    KERNEL_SECONDS,
    compile_time,
    is_recurrent,
    obstacle,
)
from onnxloop.kernels.lower.outline import results_of
from onnxloop.kernels.lower.profit import MANY_ROWS, is_dense_image_filter, is_heavy, needs_a_loop
from onnxloop.kernels.lower.weights import is_large, matrix_of, screened_nodes, streamed_type
from onnxloop.ops.table import operator_of
from onnxloop.passes.journal import Entry
from onnxloop.passes.rewriting import Context

_FEWEST_OPERATORS = 3  # in a group without a loop
_COST = CostModel(ANY_CPU)
# Budgets for the estimated time to compile.
_QUADRATIC_SECONDS = 12  # of one kernel
_LOOP_FREE_QUADRATIC_SECONDS = 1
_LOOP_FREE_SECONDS = 10  # of all the different kernels without a loop together
_VIEWS = ("Identity", "Squeeze", "Transpose", "Unsqueeze")


def is_size(value: Value) -> bool:
    """Whether it is integer arithmetic on sizes, which a kernel knows without computing it."""
    if value.dims is None or value.dtype.kind != "i":
        return False
    origin = None if value.item is None else getattr(as_atom(value.item), "origin", None)
    return origin is None or origin[0] is not value


def gives_only_sizes(node: Node) -> bool:
    return all(map(is_size, filter(None, node.outputs)))


def _has_loop(group: list[Node]) -> bool:
    return any(is_recurrent(part) for node in group for part in node.walk())


def stays_outside(node: Node) -> bool:
    """Whether ONNX Runtime runs the node if it stands outside all loops."""
    return not gives_only_sizes(node) and (is_heavy(node, False, "cpu") or bool(obstacle(node)))


def find_groups(graph: Graph, context: Context) -> list[list[Node]]:
    """The groups of `graph` in order, then those in the bodies of the nodes that stay."""
    groups = _all_groups(graph, context)
    plain = {
        group[0]: (enclosing_loop(group[0].graph) is None, form_of(group)) for group in groups if not _has_loop(group)
    }
    seconds = {plain[group[0]]: compile_time(group).seconds for group in groups if group[0] in plain}
    counts, room, chosen = Counter(plain.values()), float(_LOOP_FREE_SECONDS), set()
    for kind in sorted(counts, key=lambda kind: (kind[0], -counts[kind], -len(kind[1]))):  # those that run most often
        if seconds[kind] <= room:
            chosen.add(kind)
            room -= seconds[kind]
    if left := [first for first, kind in plain.items() if kind not in chosen]:
        context.declined(left[0], f"{len(left)} more groups without a loop would take too long to compile")
    return [group for group in groups if group[0] not in plain or plain[group[0]] in chosen]


def form_of(group: list[Node]) -> tuple[object, ...]:
    """Groups of one form, as in the layers of a transformer, share a kernel."""
    parts = [(part, part.output.shape or ()) for node in group for part in node.walk()]
    return tuple((part.op, *(size if isinstance(size, int) else None for size in shape)) for part, shape in parts)


def _all_groups(graph: Graph, context: Context) -> list[list[Node]]:
    device, in_loop = context.settings.device, enclosing_loop(graph) is not None
    blocked = cache(partial(obstacle, device=device))

    def fits(node: Node) -> bool:
        return not gives_only_sizes(node) and not blocked(node)

    large = large_products(graph) if device == "cpu" else []
    streamed = [group for group in _streamed_groups(graph, large) if all(map(fits, group))]
    apart = {*large, *(node for group in streamed for node in group)}

    def light(node: Node) -> bool:
        return node not in apart and fits(node) and not is_heavy(node, in_loop, device)

    groups = _components(graph, light)
    if not in_loop:
        stay = {n for group in groups if not _has_loop(group) for n in group if needs_a_loop(n, device)}
        groups = _components(graph, lambda node: node not in stay and light(node)) if stay else groups
    groups = [group for group in groups if _pays(group)] + streamed
    taken = {node for group in groups for node in group}
    for node in graph.live_nodes():
        if node not in taken:
            if is_recurrent(node) and (found := blocked(node)):
                loop = node.name if isinstance(node, Loop) else ""
                context.entries.append(Entry(context.name, False, loop, str(found.node), found.reason))
            for body in node.bodies if isinstance(node, Loop) or node.op == "If" else ():
                groups += _all_groups(body, context)
    return groups


def large_products(graph: Graph) -> list[Node]:
    """Where the weights of all products overflow the caches, each product of few rows runs at the memory's speed."""
    products = {node: weights for node in graph.live_nodes() if (weights := matrix_of(node)) and is_large(weights)}
    if not _COST.comes_from_memory(sum(weights.size for weights in products.values())):
        return []
    return [node for node in products if not at_most(MANY_ROWS, product((node.output.shape or ())[-2:-1]))]


def _streamed_groups(graph: Graph, products: list[Node]) -> list[list[Node]]:
    """A kernel is faster on few rows if it reads fewer bytes. Each product has its own, so that layers share them."""
    screens = {path[0]: path for node in graph.live_nodes() if (path := screened_nodes(node))}
    few = [node for node in products if node.output.shape]
    return [screens.get(node, [node]) for node in few if node in screens or streamed_type(node.inputs[1]) is not None]


def _pays(group: list[Node]) -> bool:
    if _has_loop(group):
        return True
    if enclosing_loop(group[0].graph):
        return len(group) >= _FEWEST_OPERATORS
    neighbours = {value.producer for node in group for value in node.inputs}
    neighbours.update(user for node in group for value in node.outputs for user in value.users)
    if any(isinstance(node, Node) and is_dense_image_filter(node) for node in neighbours.difference(group)):
        return False  # ONNX Runtime fuses what lies around these, in a layout of its own
    return sum(not operator_of(part).moves_data_only for node in group for part in node.walk()) >= _FEWEST_OPERATORS


def _components(graph: Graph, eligible: Callable[[Node], bool]) -> list[list[Node]]:
    """A path that leaves the eligible nodes and comes back raises the level; groups are connected and of one level."""
    nodes = graph.live_nodes()
    members = {node for node in nodes if eligible(node)}
    joins: dict[Node, list[Node]] = {}  # the producers that may share a kernel with the node
    level: dict[Node, int] = {}
    for node in nodes:
        producers = [value.producer for value in node.reads() if value.producer in level]
        sized_by = _size_sources(node) if node in members else set()
        joins[node] = [p for p in producers if p in members and node in members and p not in sized_by]
        raised = [level[p] + (node in members and p not in joins[node]) for p in [*producers, *sized_by] if p in level]
        level[node] = max([*raised, 0 if node in members else -1])
    for node in reversed(nodes):  # views and fills go to where they are read
        users = [user for value in node.outputs for user in value.users]
        joined = [level[user] for user in users if isinstance(user, Node) and node in joins.get(user, ())]
        if operator_of(node).moves_data_only and joined and len(joined) == len(users):
            level[node] = min(joined)
    leader = {node: node for node in members}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            leader[node] = node = leader[leader[node]]
        return node

    for node in nodes:
        for producer in joins[node]:
            if level[producer] == level[node]:
                leader[find(node)] = find(producer)
    groups: dict[Node, list[Node]] = {}
    for node in nodes:
        if node in members:
            groups.setdefault(find(node), []).append(node)
    return [part for group in sorted(groups.values(), key=lambda group: level[group[0]]) for part in _split(group)]


def _split(group: list[Node]) -> list[list[Node]]:
    """Consecutive parts within the budgets.

    Loops are parted where the least data passes, which is the same place in each of a stack of layers, so that they
    share kernels. Without a loop, a large kernel gains little, and the parts are those quickest to compile.
    """
    if _longest_part(group, _QUADRATIC_SECONDS) == len(group):
        return [group]
    parts, loops = [], _has_loop(group)
    while (length := _longest_part(group, _QUADRATIC_SECONDS if loops else _LOOP_FREE_QUADRATIC_SECONDS)) < len(group):
        if loops:
            length = min(range(length, length // 2, -1), key=partial(_elements_passed, group))
        parts.append(group[:length])
        group = group[length:]
    return [*parts, group]


def _longest_part(group: list[Node], quadratic_seconds: float) -> int:
    time = CompileTime()
    for length, node in enumerate(group):
        time = time.plus(compile_time([node]))
        if length and (time.quadratic > quadratic_seconds or time.seconds > KERNEL_SECONDS):
            return length
    return len(group)


def _elements_passed(group: list[Node], length: int) -> int:
    """Of the results that a kernel of the first `length` nodes would have."""
    return sum(estimate(product(value.shape)) for value in results_of(group[:length]))


def _size_sources(node: Node) -> set[Node]:
    """The nodes whose results decide the shapes that `node` works with."""
    if node.op in _VIEWS:  # they need no memory, so their sizes may become known late
        return set()
    values = (value for part in node.walk() for value in (*part.inputs, *part.outputs) if value)
    origins = (symbol.origin[0] for value in values for symbol in symbols(*value.shape))
    return {origin.producer for origin in origins if origin.producer and origin.producer is not node}
