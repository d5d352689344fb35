"""Follows each loop's body through the passes, so that a report can show which pass took which node."""

from dataclasses import dataclass, field, replace

from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.record import Box, LoopHistory
from onnxloop.report.loops import describe

Picture = list[tuple[Box, Node | None]]


@dataclass
class _Followed:
    loop: Loop
    made_by: str
    first: Picture
    latest: Picture | None = None
    removed_by: str = ""
    arrived: dict[Node, str] = field(default_factory=dict)
    left: dict[Node, str] = field(default_factory=dict)


class Historian:
    """Its two `watch` methods are the journal's."""

    def __init__(self) -> None:
        self._loops: dict[str, _Followed] = {}
        self._fused: set[Node] = set()

    def watch(self, rewrite: str, graph: Graph) -> None:
        loops, known = (
            [node for node in graph.walk() if isinstance(node, Loop)],
            {each.loop for each in self._loops.values()},
        )
        present = {loop.name: loop for loop in sorted(loops, key=known.__contains__)}  # a copy has its original's name
        for name, followed in self._loops.items():
            if name not in present and followed.latest is not None:
                followed.left = dict.fromkeys(followed.arrived, rewrite) | followed.left
                followed.latest, followed.removed_by = None, rewrite
        for name, loop in present.items():
            picture = _picture(loop)
            nodes = {node for _, node in picture if node}
            if name not in self._loops:
                self._loops[name] = _Followed(loop, rewrite, picture, arrived=dict.fromkeys(nodes, ""))
            followed = self._loops[name]
            followed.loop, followed.latest, followed.removed_by = loop, picture, ""
            followed.left = dict.fromkeys(followed.arrived.keys() - nodes, rewrite) | followed.left
            followed.arrived = dict.fromkeys(nodes, rewrite) | followed.arrived

    def watch_kernel(self, group: list[Node]) -> None:
        self._fused.update(part for node in group for part in node.walk())

    def histories(self) -> list[LoopHistory]:
        return [
            LoopHistory(
                name,
                self._marked(followed.first, followed.left),
                None if followed.latest is None else self._marked(followed.latest, followed.arrived),
                followed.made_by,
                followed.removed_by,
                followed.loop in self._fused,
            )
            for name, followed in self._loops.items()
        ]

    def _marked(self, picture: Picture, rewrites: dict[Node, str]) -> list[Box]:
        return [
            replace(box, rewrite=rewrites.get(node, ""), fused=node in self._fused) if node else box
            for box, node in picture
        ]


def _picture(loop: Loop) -> Picture:
    """Without what no result needs: a pass may leave its leftovers to `dead-code`, and still deserves the credit."""
    carries = [carry for carry in loop.carries if carry.next is not carry.current]  # the others are as good as captured
    results = [(f"next {number}", carry.next) for number, carry in enumerate(carries, 1)]
    results += [("stack", stack.element) for stack in loop.stacks]
    if loop.proceed.graph is loop.body:
        results.append(("go on?", loop.proceed))
    needed, nodes = {value for _, value in results}, []
    for node in reversed(loop.body.live_nodes()):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(node.reads())
    picture: Picture = []
    positions: dict[Value, int] = {}

    def add(box: Box, node: Node | None, reads: list[Value], writes: list[Value]) -> None:
        sources = dict.fromkeys(positions[value] for value in reads if value in positions)
        positions.update(dict.fromkeys(writes, len(picture)))
        picture.append((replace(box, reads=tuple(sources)), node))

    inputs = [("step", loop.index)] + [("row", part.element) for part in loop.slices]
    for label, value in inputs + [(f"state {number}", carry.current) for number, carry in enumerate(carries, 1)]:
        if value in needed:
            add(Box(label, describe(value)), None, [], [value])
    for node in reversed(nodes):
        outputs = list(filter(None, node.outputs))
        add(Box(node.op, "\n".join(map(describe, outputs)), node=str(node)), node, node.reads(), outputs)
    for label, value in results:
        add(Box(label, describe(value)), None, [value], [])
    return picture
