"""The Switch and Merge nodes of one frame become Ifs.

f, t = Switch(x, p);  Merge(g(f), h(t))   ->   If(p) { h(x) } else { g(x) }

A dataflow cond has no name: a node is in a branch because it depends on one side of a Switch. `_SwitchN` has more
than two sides, and gives a `Case` node with one branch for each.
"""

from collections import defaultdict

import numpy as np

from onnxloop.errors import OnnxloopError
from onnxloop.graph.ir import Graph, Node, Value, constant
from onnxloop.graph.order import sort_nodes
from onnxloop.passes.frames.order import DATAFLOW_DOMAIN, Controls, in_order, is_op, make_identity, predecessors

SWITCHES = ("Switch", "_SwitchN")
Guards = dict[Value, int]  # the side of each predicate on which something runs


def recover_branches(graph: Graph, controls: Controls) -> None:
    graph.nodes = in_order(graph.live_nodes(), controls)
    if any(is_op(node, "Merge", *SWITCHES) for node in graph.nodes):
        _Recovery(graph, controls).run()


def _refuse(node: Node, problem: str) -> OnnxloopError:
    return OnnxloopError(f"a cond is malformed: {node.op} {node.name!r} {problem}")


def _predicate(switch: Node) -> Value:
    value = switch.inputs[1]
    while value.producer and is_op(value.producer, "Identity", *SWITCHES) and value.producer.inputs:
        value = value.producer.inputs[0]
    return value


class _Recovery:
    def __init__(self, graph: Graph, controls: Controls):
        self.graph, self.controls = graph, controls
        self.guards: dict[Node | Value, Guards | None] = {}  # None for what never runs
        self.joins: dict[Node, tuple[Value, dict[int, int]]] = {}  # a Merge's predicate, and its input for each side
        self.widths: dict[Value, int | None] = {}  # the number of sides of a Case's index
        self.sources: dict[Node, list[Node]] = {}
        self.readers: dict[Node, list[Node]] = defaultdict(list)

    def run(self) -> None:
        nodes = self.graph.live_nodes()
        for node in nodes:
            self._guard(node)
        for value in self.graph.outputs:
            if self.guards.get(value, {}) != {} and value.producer:
                raise _refuse(value.producer, "runs on one side only, and no Merge follows it")
        for node in nodes:
            if self.guards[node] is None:
                node.remove()
            elif is_op(node, *SWITCHES):
                node.replace_with(*[node.inputs[0]] * len(node.outputs))
        self._nest(self.graph, {})

    def _guard(self, node: Node) -> None:
        if is_op(node, "Merge"):
            guards = self._merged(node)
        elif is_op(node, "ControlTrigger"):  # it runs whether or not what it waits for does
            guards = {}
        else:
            waits: list[Node | Value] = [*node.reads(), *self.controls.get(node, ())]
            guards = self._union(node, [self.guards.get(source, {}) for source in waits])
        self.guards[node] = guards
        self.guards |= dict.fromkeys(node.outputs, guards)
        if guards is not None and is_op(node, *SWITCHES):
            if len(node.inputs) != 2:
                raise _refuse(node, f"has {len(node.inputs)} inputs")
            predicate = _predicate(node)
            self.widths[predicate] = node.attrs.get("num_outs", len(node.outputs)) if node.op == "_SwitchN" else None
            for side, value in enumerate(node.outputs):
                self.guards[value] = guards | {predicate: side} if guards.get(predicate, side) == side else None
        self.sources[node] = [other for other in predecessors(node, self.controls) if self.guards.get(other)]
        for other in self.sources[node]:
            self.readers[other].append(node)

    def _union(self, node: Node, sources: list[Guards | None]) -> Guards | None:
        union: Guards = {}
        for guards in sources:
            if guards is None:
                return None
            if any(union.setdefault(predicate, side) != side for predicate, side in guards.items()):
                raise _refuse(node, "has inputs from two sides of one cond")
        return union

    def _merged(self, merge: Node) -> Guards | None:
        live = {k: guards for k, value in enumerate(merge.inputs) if (guards := self.guards.get(value, {})) is not None}
        if not merge.inputs:
            raise _refuse(merge, "has no inputs")
        if not live:
            return None
        first = next(iter(live.values()))
        if len(live) == 1:  # its Switch was on a predicate that is already decided
            arrived, position = _results(merge, *live)
            for value in merge.outputs[1:]:
                value.replace_with(position)
            merge.set_inputs([arrived])
            make_identity(merge)
            return first
        differing = {p for guards in live.values() for p in (*guards, *first) if guards.get(p) != first.get(p)}
        predicate = differing.pop() if len(differing) == 1 else None
        sides = {guards[predicate]: k for k, guards in live.items() if predicate is not None and predicate in guards}
        if predicate is None or not len(sides) == len(live) == (self.widths[predicate] or 2) == max(sides) + 1:
            raise _refuse(merge, "does not join the sides of one cond")
        self.joins[merge] = predicate, sides
        return {other: side for other, side in first.items() if other is not predicate}

    def _open(self, node: Node, decided: Guards) -> list[Value]:
        """The predicates that guard the node and have no If around it yet."""
        return [predicate for predicate in self.guards.get(node) or () if predicate not in decided]

    def _nest(self, graph: Graph, decided: Guards) -> None:
        """Outermost first. Nodes that no Merge follows are there for their effects, and get an If without results."""
        nodes = graph.live_nodes()
        places = {node: place for place, node in enumerate(nodes)}
        merges = [(node, self.joins[node][0]) for node in nodes if node in self.joins and not self._open(node, decided)]
        ends = [(node, guards[0]) for node in nodes if len(guards := self._open(node, decided)) == 1]
        for seed, predicate in merges + ends:
            if not seed.removed and seed.graph is graph:
                members = sorted(self._cond_of(seed, predicate, decided, places), key=places.__getitem__)
                nodes[places[members[0]]] = self._build(graph, members, predicate, decided)
        graph.nodes = nodes
        if stray := [node for node in graph.live_nodes() if self._open(node, decided)]:
            raise _refuse(stray[0], "is in conds that are not nested")
        try:
            sort_nodes(graph)
        except OnnxloopError as error:
            raise OnnxloopError(f"a branch that reads its own cond's result is not supported: {error}") from error

    def _cond_of(self, seed: Node, predicate: Value, decided: Guards, places: dict[Node, int]) -> set[Node]:
        """All that hangs together with `seed` under the predicate, with the Merges that end it."""

        def inside(node: Node) -> bool:
            return predicate in (self.guards[node] or ())

        def ends(node: Node) -> bool:
            return node in self.joins and self.joins[node][0] is predicate and not self._open(node, decided)

        found, pending = {seed}, [seed]
        while pending:
            node = pending.pop()
            near = list(filter(inside, self.sources[node]))
            near += [other for other in self.readers[node] if inside(node) and (inside(other) or ends(other))]
            pending += [other for other in near if other not in found]
            found.update(near)
        return {node for node in found if node in places and not node.removed}

    def _build(self, graph: Graph, members: list[Node], predicate: Value, decided: Guards) -> Node:
        width = self.widths[predicate]
        branches = [Graph(graph.opset, name=f"branch_{side}") for side in range(width or 2)]
        merges = [node for node in members if predicate not in (self.guards[node] or ())]
        for node in members:
            if (guards := self.guards[node]) and predicate in guards:
                branches[guards[predicate]].append(node)
        wanted = [(merge, k) for merge in merges for k, value in enumerate(merge.outputs[:2]) if not k or value.users]
        for side, branch in enumerate(branches):
            branch.set_outputs(_results(merge, self.joins[merge][1][side])[k] for merge, k in wanted)
        results, name = [merge.outputs[k] for merge, k in wanted], (merges or members)[0].name
        for merge in merges:
            merge.remove()
        if width:
            holder = Node("Case", [predicate], results, {"branches": branches}, name, DATAFLOW_DOMAIN)
        else:
            holder = Node("If", [predicate], results, {"then_branch": branches[1], "else_branch": branches[0]}, name)
        holder.graph = graph
        for side, branch in enumerate(branches):
            self._nest(branch, decided | {predicate: side})
        return holder


def _results(merge: Node, position: int) -> tuple[Value, Value]:
    """A Merge's outputs when that input arrives."""
    return merge.inputs[position], constant(position, np.int32)
