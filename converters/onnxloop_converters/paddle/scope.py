"""Translates ops in order, keeping what each variable holds at that point."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxloop.graph.ir import Node, Value
from onnxloop.graph.symbolic import Dim
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import PartialShape, UnknownError
from onnxloop_converters.paddle.program import GRAD, Block, Op, Variable
from onnxloop_converters.toolkit.control import State
from onnxloop_converters.toolkit.table import Table, blaming

# Each entry is `translate(scope, op)`, and sets the variables that the op writes.
TABLE = Table("Paddle")
MOST_VISITS = 1000  # of one op: each loop around it is drafted several times


class Trace(NamedTuple):
    """How an op was translated, for its gradient op."""

    nodes: list[Node]
    operands: Mapping[str | int, list[Value]]
    results: Mapping[str, State]  # of a recurrent op, all the variables of its step


@dataclass
class Translation:
    """What all scopes of a program share."""

    variables: Mapping[str, Variable]
    traces: dict[Op, Trace] = field(default_factory=dict)
    visits: dict[Op, int] = field(default_factory=dict)
    equal_sizes: list[tuple[Dim, Dim]] = field(default_factory=list)  # see `Scope.expect_equal`


@dataclass
class Scope:
    build: Builder
    values: ChainMap[str, State]
    shared: Translation

    def __getitem__(self, name: str) -> State:
        if name not in self.values:
            raise UnknownError(f"it reads {name!r}, which has no value there")
        return self.values[name]

    def tensor(self, name: str) -> Value:
        if not isinstance(value := self[name], Value):
            raise UnknownError(f"{name!r} is a tensor array")
        return value

    def assign(self, names: Iterable[str], states: Iterable[State]) -> None:
        self.values.update(zip(names, states, strict=True))

    def expect_equal(self, a: PartialShape, b: PartialShape) -> None:
        """Note sizes that the program needs to be equal, unless only a branch does."""
        if not any(graph.parent and graph.parent.op == "If" for graph in self.build.graph.scopes()):
            self.shared.equal_sizes += [(x, y) for x, y in zip(a, b, strict=False) if x is not None and y is not None]

    def inner(self, build: Builder, *bound: Mapping[str, State]) -> Scope:
        """A scope for a body, in which the first of `bound` that has a name wins."""
        return Scope(build, ChainMap({}, *map(dict, bound), *self.values.maps), self.shared)

    def run(self, block: Block) -> None:
        for op in block.ops:
            with blaming(f"{op.type} {op.name!r}"):
                self.shared.visits[op] = self.shared.visits.get(op, 0) + 1
                if self.shared.visits[op] > MOST_VISITS:
                    raise UnknownError("the loops around it are nested too deeply")
                start = len(self.build.graph.nodes)
                TABLE[table_key(op)](self, op)
                self._name(op, self.build.graph.nodes[start:])

    def _name(self, op: Op, nodes: list[Node]) -> None:
        """Reports show these names, which is how they tell which backward op needs which forward variable."""
        label = op.forward.name + GRAD if op.forward and op.blocks else op.name
        for node in nodes:
            node.name = node.name or f"{op.type}:{label}" + (f"/{node.op}" if op.blocks else "")
            for value in filter(None, node.outputs):
                value.name = f"{label}/{value.name.rpartition('/')[2]}"
        for name in sorted(op.writes):
            if isinstance(result := self.values.get(name), Value) and result.producer in nodes:
                result.name = name


def table_key(op: Op) -> str:
    """One entry serves the gradient ops of all the others."""
    return GRAD if op.forward and not op.blocks else op.type
