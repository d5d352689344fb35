"""Dataflow frames become loops, innermost first.

Enter -> Merge -> Switch -> ... -> NextIteration -> (the Merge),  Switch -> Exit   ->   loop { ... }

Merge has the variable, LoopCond the test and Switch:1 the body. The test comes first in a frame and last in a loop,
so it is copied: before the loop, and onto the next values. Enter and Exit stay outside, as Identity nodes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from onnxloop.errors import OnnxloopError
from onnxloop.graph.clone import clone
from onnxloop.graph.ir import Graph, Node, Value, constant
from onnxloop.graph.loop import UNLIMITED, Carry, Loop
from onnxloop.graph.order import ancestors, sort_nodes
from onnxloop.passes.frames.branches import recover_branches
from onnxloop.passes.frames.order import Controls, in_order, is_op, make_identity, predecessors

FRAME_OPS = ("Enter", "Merge", "Switch", "LoopCond", "NextIteration", "Exit")
REF_OPS = tuple(f"Ref{op}" for op in FRAME_OPS if op != "LoopCond")
BATCH_LABEL = "_batch_label"


@dataclass(eq=False)
class _Frame:
    name: str
    parent: _Frame | None
    nodes: list[Node] = field(default_factory=list)  # with its Enters and Exits

    def refuse(self, node: Node, problem: str) -> OnnxloopError:
        place = f"frame {self.name!r} is malformed" if self.parent else "the graph is malformed outside any frame"
        return OnnxloopError(f"{place}: {node.op} {node.name!r} {problem}")


class _Variable(NamedTuple):
    merge: Node
    advance: Node  # its NextIteration
    switch: Node | None  # pruned where only the test reads the variable
    leaving: list[Node]  # from the Switch to the Exit, if that was not pruned


def group_frames(graph: Graph, controls: Controls | None = None) -> None:
    """Replace the dataflow nodes of `graph`, which may be in any order, by loops and Ifs.

    `controls` lists the nodes that a node waits for: they alone tie a constant to its frame or branch.
    """
    _Grouping(graph, dict(controls or {})).run()


class _Grouping:
    def __init__(self, graph: Graph, controls: Controls):
        self.graph, self.controls = graph, controls
        self.root = _Frame("", None)
        self.frames: dict[str, _Frame] = {}  # parents come before their children
        self.homes: dict[Node, _Frame] = {}  # where a node's results are
        self.labels: dict[Node, str | None] = {}  # None for what all copies of a frame share
        self.advances: dict[Node, list[Node]] = {}  # the back edges of each Merge

    def run(self) -> None:
        for node in self.graph.live_nodes():
            if is_op(node, *REF_OPS):
                node.op = node.op.removeprefix("Ref")
        for node in self.graph.live_nodes():
            if is_op(node, "Merge"):
                self._cut_back_edges(node)
        for node in in_order(self.graph.live_nodes(), self.controls):
            self._assign(node)
        for value in self.graph.outputs:
            if (frame := self.homes.get(value.producer, self.root)) is not self.root:  # type: ignore[arg-type]
                raise OnnxloopError(
                    f"{value.name!r} has a value at each step of frame {frame.name!r}, and no one value"
                )
        for frame in reversed(self.frames.values()):
            self._collapse(frame)
        _fill(self.graph, self.root.nodes)
        recover_branches(self.graph, self.controls)

    def _cut_back_edges(self, merge: Node) -> None:
        backward = [x for x in merge.inputs if x.producer and is_op(x.producer, "NextIteration")]
        self.advances[merge] = [x.producer for x in backward if x.producer]
        merge.set_inputs(x for x in merge.inputs if x not in backward)

    def _assign(self, node: Node) -> None:
        before = [other for other in predecessors(node, self.controls) if other in self.homes]
        outside = [self.root for x in node.inputs if x and not x.producer and x.array is None]  # the graph's inputs
        frame, *others = dict.fromkeys([*(self.homes[other] for other in before), *outside]) or [self.root]
        if others:
            inner = frame if frame.parent else others[0]
            places = " and ".join(f"frame {f.name!r}" if f.parent else "outside any frame" for f in (frame, others[0]))
            raise inner.refuse(node, f"has inputs from {places}")
        inherited = [label for other in before if frame.parent and (label := self.labels[other]) is not None]
        self.labels[node] = node.attrs.pop(BATCH_LABEL, None) or max(inherited, default=None)
        if any(is_op(other, "NextIteration") for other in before):
            raise frame.refuse(node, "reads a NextIteration, which only a Merge may")
        if is_op(node, "Enter"):
            frame = self._entered(node, frame)
        elif is_op(node, "Merge") and self.advances[node]:
            self.labels[node] = self.labels[node] or ""
        if not frame.parent and (is_op(node, "Exit", "LoopCond", "NextIteration") or self.advances.get(node)):
            raise frame.refuse(node, "follows no Enter")
        if is_op(node, *FRAME_OPS) and node.op != "Merge" and len(node.inputs) != 1 + (node.op == "Switch"):
            raise frame.refuse(node, f"has {len(node.inputs)} inputs")
        frame.nodes.append(node)
        self.homes[node] = frame.parent if frame.parent and is_op(node, "Exit") else frame

    def _entered(self, enter: Node, parent: _Frame) -> _Frame:
        name = enter.attrs.get("frame_name")
        if not name or not isinstance(name, str):
            raise parent.refuse(enter, "has no frame name")
        frame = self.frames.setdefault(name, _Frame(name, parent))
        if frame.parent is not parent:
            raise frame.refuse(enter, "enters it from another frame than the other Enters")
        return frame

    def _collapse(self, frame: _Frame) -> None:
        assert frame.parent
        enters = [node for node in frame.nodes if is_op(node, "Enter")]
        inside = in_order([node for node in frame.nodes if not is_op(node, "Enter")], self.controls)
        for enter in enters:
            if not enter.attrs.get("is_constant") and not all(map(self.advances.get, enter.output.outputs)):
                stray = next(user for user in enter.output.outputs if not self.advances.get(user))
                problem = "has no NextIteration" if is_op(stray, "Merge") else "reads an Enter that is not constant"
                raise frame.refuse(stray, problem)
        frame.parent.nodes += enters
        for label, members in self._copies(inside).items():
            copy = _Frame(f"{frame.name} ({label})" if label else frame.name, frame.parent, members)
            outside = self._build(copy, enters)
            frame.parent.nodes += outside
            self.labels |= {node: label or None for node in outside if node not in self.labels}
        for enter in enters:
            make_identity(enter)

    def _copies(self, nodes: list[Node]) -> dict[str, list[Node]]:
        """The nodes of each loop that goes by this frame's name. Each gets its own copy of those that all share."""
        labels = dict.fromkeys(label for node in nodes if (label := self.labels[node]) is not None)
        named = [label for label in labels if label]
        if len(labels) <= 1 or (len(named) == 1 and sum(is_op(node, "LoopCond") for node in nodes) == 1):
            return {named[0] if named else "": nodes}
        shared = [node for node in nodes if self.labels[node] is None]
        copies = {}
        for label in labels:
            twins: dict[Value, Value] = {}
            clones = {node: clone(node, twins) for node in shared}
            own = [node for node in nodes if self.labels[node] == label]
            for user in (inner for node in own for inner in node.walk()):
                user.set_inputs(twins.get(value, value) for value in user.inputs)
                for body in user.bodies:
                    body.set_outputs(twins.get(value, value) for value in body.outputs)
            for node in shared + own:
                self.controls[clones.get(node, node)] = [clones.get(x, x) for x in self.controls.get(node, ())]
            copies[label] = [*clones.values(), *own]
        for node in shared:
            node.remove()
        return copies

    def _build(self, frame: _Frame, enters: list[Node]) -> list[Node]:
        """The nodes that stand for one verified loop in the frame around it."""
        test = _only_test(frame, enters)
        variables = [self._variable(frame, node, test) for node in frame.nodes if self.advances.get(node)]
        structure = {test, *(node for v in variables for node in (v.merge, v.advance, v.switch, *v.leaving) if node)}
        for node in frame.nodes:
            if node not in structure and (is_op(node, "Exit", "NextIteration") or test.output in node.inputs[1:2]):
                raise frame.refuse(node, "belongs to no loop variable")
        loop = Loop(constant(UNLIMITED), Graph(self.graph.opset), frame.name)
        loop.update(proceed=test.inputs[0], carries=list(map(_carry, variables)))
        for variable, carry in zip(variables, loop.carries, strict=True):
            variable.merge.output.replace_with(carry.current)
            if variable.switch:
                for value, meaning in zip(variable.switch.outputs, (carry.final, carry.current), strict=False):
                    value.replace_with(meaning)
        test.output.replace_with(constant(True, bool))
        leaving = [node for variable in variables for node in variable.leaving]
        for node in leaving:
            make_identity(node)
            self.controls.pop(node, None)
        for node in structure.difference(leaving):
            node.remove()
        _fill(loop.body, [node for node in frame.nodes if node not in structure])
        recover_branches(loop.body, self.controls)
        self.controls[loop] = [enter for enter in enters if enter.output in loop.inputs]
        return [*_test_twice(loop), loop, *leaving]

    def _variable(self, frame: _Frame, merge: Node, test: Node) -> _Variable:
        advance, *more = self.advances[merge]
        enter = merge.input(0).producer
        if more or len(merge.inputs) != 1 or not enter or not is_op(enter, "Enter"):
            raise frame.refuse(merge, "must join one Enter and one NextIteration")
        if enter.attrs.get("is_constant"):
            raise frame.refuse(merge, "reads a constant Enter")
        if advance not in frame.nodes:
            raise frame.refuse(merge, f"has its NextIteration {advance.name!r} in another frame")
        if any(value.users for value in merge.outputs[1:]):
            raise frame.refuse(merge, "is asked which of its inputs arrived")
        switches = [node for node in merge.output.outputs if is_op(node, "Switch") and node.inputs[1] is test.output]
        if len(switches) > 1:
            raise frame.refuse(merge, "has two Switches on the LoopCond")
        leaving = list(switches[0].output.outputs) if switches else []
        for node in leaving:
            if not is_op(node, "Exit"):
                if not is_op(node, "Identity", "RefIdentity"):
                    raise frame.refuse(node, "stands between a Switch and its Exit")
                leaving += node.output.outputs
        if len(exits := [node for node in leaving if is_op(node, "Exit")]) > 1:
            raise frame.refuse(exits[1], "is the second Exit of one Switch")
        return _Variable(merge, advance, switches[0] if switches else None, leaving)


def _only_test(frame: _Frame, enters: list[Node]) -> Node:
    tests = [node for node in frame.nodes if is_op(node, "LoopCond")]
    if not tests:
        raise frame.refuse((frame.nodes or enters)[0], "leads to no LoopCond")
    if len(tests) > 1:
        raise frame.refuse(tests[1], f"is a second LoopCond beside {tests[0].name!r}")
    return tests[0]


def _carry(variable: _Variable) -> Carry:
    name = variable.merge.name or "state"
    return Carry(variable.merge.inputs[0], Value(name), variable.advance.inputs[0], Value(f"{name}_final"))


def _test_twice(loop: Loop) -> list[Node]:
    """The body's `proceed` tests the current values: test the next ones instead, and return the first test."""
    needed = ancestors(loop.body, [loop.proceed])
    nodes = [node for node in loop.body.live_nodes() if not needed.isdisjoint(node.outputs)]
    first = {carry.current: carry.initial for carry in loop.carries}
    later = {carry.current: carry.next for carry in loop.carries}
    before = [clone(node, first) for node in nodes]
    for node in nodes:
        loop.body.append(clone(node, later))
    loop.update(condition=first.get(loop.proceed, loop.proceed), proceed=later.get(loop.proceed, loop.proceed))
    for node in reversed(nodes):
        if not any(value.users for value in node.outputs):
            node.remove()
    sort_nodes(loop.body)
    return before


def _fill(graph: Graph, nodes: list[Node]) -> None:
    graph.nodes = []
    for node in nodes:
        graph.append(node)
