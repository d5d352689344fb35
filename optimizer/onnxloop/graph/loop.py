"""The one view of a loop. Only this module knows where its operands are.

`passes.raise_loops` turns ONNX's Loop and Scan into it, and `passes.lower_loops` turns it back.
"""

from __future__ import annotations

from typing import NamedTuple

from onnxloop.graph.ir import Graph, Node, Value, constant
from onnxloop.graph.symbolic import Dim, Symbol, at_most

INTERNAL_DOMAIN = "onnxloop.internal"
UNLIMITED = 2**63 - 1


class Carry(NamedTuple):
    initial: Value
    current: Value
    next: Value
    final: Value


class Slice(NamedTuple):
    """Step i sees `source[i]`. The source has exactly one row per step."""

    source: Value
    element: Value


class Stack(NamedTuple):
    """`stacked[i]` is `element` at step i."""

    element: Value
    stacked: Value


class Loop(Node):
    """Runs `body` while `index < limit` and the condition holds: first `condition`, then each step's `proceed`.

    All three are scalars. `count` is the number of steps that ran. Slices and stacks go forward along axis 0;
    other axes and directions are Transpose and Slice nodes outside. Only counted loops have slices.
    """

    def __init__(self, limit: Value, body: Graph, name: str):
        """A counted loop that carries nothing yet; the nodes already in `body` stay."""
        body.set_inputs([Value("step")])
        body.set_outputs([constant(True, bool)])
        super().__init__("Loop", [limit, constant(True, bool)], [Value("count")], {"body": body}, name, INTERNAL_DOMAIN)
        self.body = body
        self._carried = 0
        self.step_symbol = Symbol("step", origin=(self.index, None))
        self.count_symbol = Symbol("steps", origin=(self.count, None))

    @property
    def limit(self) -> Value:
        return self.inputs[0]

    @property
    def condition(self) -> Value:
        return self.inputs[1]

    @property
    def index(self) -> Value:
        return self.body.inputs[0]

    @property
    def proceed(self) -> Value:
        return self.body.outputs[0]

    @property
    def count(self) -> Value:
        return self.outputs[0]

    @property
    def counted(self) -> bool:
        """Whether `limit` alone decides how many steps run."""
        return self.condition.item == 1 and self.proceed.item == 1

    @property
    def trips(self) -> Dim:
        steps = self.count.item
        assert steps is not None, "the loop has not been inferred"
        return steps

    @property
    def always_runs(self) -> bool:
        limit = self.limit.item
        return self.condition.item == 1 and limit is not None and at_most(1, limit)

    @property
    def carries(self) -> list[Carry]:
        lists = self.inputs[2:], self.body.inputs[1:], self.body.outputs[1:], self.outputs[1 : 1 + self._carried]
        return list(map(Carry, *lists))

    @property
    def slices(self) -> list[Slice]:
        return list(map(Slice, self.inputs[2 + self._carried :], self.body.inputs[1 + self._carried :]))

    @property
    def stacks(self) -> list[Stack]:
        return list(map(Stack, self.body.outputs[1 + self._carried :], self.outputs[1 + self._carried :]))

    @property
    def operands_pair_up(self) -> bool:
        """Whether each carry, slice and stack has all its parts."""
        taken, returned = len(self.body.inputs), len(self.body.outputs)
        return len(self.inputs) == taken + 1 and len(self.outputs) == returned and self._carried < min(taken, returned)

    def update(
        self,
        *,
        limit: Value | None = None,
        condition: Value | None = None,
        proceed: Value | None = None,
        carries: list[Carry] | None = None,
        slices: list[Slice] | None = None,
        stacks: list[Stack] | None = None,
    ) -> None:
        """Replace the parts that are given."""
        carries = self.carries if carries is None else carries
        slices = self.slices if slices is None else slices
        stacks = self.stacks if stacks is None else stacks
        control = [limit or self.limit, condition or self.condition]
        self.set_inputs([*control, *(carry.initial for carry in carries), *(part.source for part in slices)])
        self.body.set_inputs([self.index, *(carry.current for carry in carries), *(part.element for part in slices)])
        self.body.set_outputs([proceed or self.proceed, *(c.next for c in carries), *(s.element for s in stacks)])
        self.set_outputs([self.count, *(carry.final for carry in carries), *(stack.stacked for stack in stacks)])
        self._carried = len(carries)

    def add_carry(self, initial: Value, name: str = "state") -> Carry:
        """A carry that stays as it is until `set_next` says otherwise."""
        current = Value(name)
        self.update(carries=[*self.carries, Carry(initial, current, current, Value(f"{name}_final"))])
        return self.carries[-1]

    def set_next(self, current: Value, value: Value) -> None:
        self.update(carries=[c._replace(next=value) if c.current is current else c for c in self.carries])

    def remove_carry(self, current: Value) -> None:
        self.update(carries=[carry for carry in self.carries if carry.current is not current])

    def add_slice(self, source: Value) -> Value:
        """The row of `source` inside the body."""
        if known := [part.element for part in self.slices if part.source is source]:
            return known[0]
        element = Value(f"{source.name}_row")
        element.dtype, element.shape = source.dtype, source.shape and source.shape[1:]
        self.update(slices=[*self.slices, Slice(source, element)])
        return element

    def add_stack(self, element: Value) -> Value:
        """`element` at all steps. Infer the loop before building on the result."""
        if known := [stack.stacked for stack in self.stacks if stack.element is element]:
            return known[0]
        self.update(stacks=[*self.stacks, Stack(element, Value(f"{element.name}_rows"))])
        return self.stacks[-1].stacked

    def keeps_shape(self, carry: Carry) -> bool:
        """Whether the carry is proven to be a tensor of one shape throughout."""
        return carry.initial.shape is not None and carry.initial.shape == carry.current.shape == carry.next.shape


def enclosing_loop(graph: Graph) -> Loop | None:
    return next((scope.parent for scope in graph.scopes() if isinstance(scope.parent, Loop)), None)
