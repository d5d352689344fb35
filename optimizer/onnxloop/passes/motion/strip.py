"""One strip of a loop's steps as a graph of its own, and the loop over strips around it.

loop(T; carry h; slice x; stack y)   ->   loop(strips; carry h) { loop(L; carry h; slice x[start : start + L]) }
"""

from collections.abc import Container, Mapping

import numpy as np

from onnxloop.analysis.masks import is_twin
from onnxloop.analysis.views import flipped_axis
from onnxloop.graph.clone import clone
from onnxloop.graph.ir import Graph, Node, Value, constant
from onnxloop.graph.loop import Carry, Loop, Slice
from onnxloop.graph.order import sort_nodes
from onnxloop.graph.scalar import INT64, index
from onnxloop.graph.symbolic import Shape, Symbol, maximum, minimum
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer_graph, record
from onnxloop.ops.layout import permutation
from onnxloop.ops.table import replaced


class Strip:
    """Passes can work on `graph` before the length of a strip is chosen. Its inputs are the states and the rows."""

    def __init__(self, loop: Loop, build: Builder, twins: Mapping[Value, Value], transparent: Container[Node]):
        """The strip reads `twins[value]` where there is one, and looks through `transparent` flips and transposes."""
        self.loop, self._build, self._twins, self._transparent = loop, build, twins, transparent
        self.graph = Graph(build.opset, name="strip")
        Node("Strip", attrs={"body": self.graph}).graph = build.graph  # lets the graph see the values around it
        self._start, self._length = self._input("start", INT64, ()), self._input("length", INT64, ())
        self._first = Symbol(origin=(self._start, None), limit=loop.trips).dim  # so that no sum with it wraps
        record(self._start, INT64, (), np.full((), index(self._first), object))
        self.length = self._length.symbol(None)
        self._steps = maximum(self.length.dim, 1)
        self._rows: list[tuple[Value, Value, int, bool]] = []  # the input, its tensor, the axis, whether backwards
        self._states: list[tuple[Carry, Value]] = []
        self._state_of: dict[Value, int] = {}  # by each carry's result
        self._fill()

    def _input(self, name: str, dtype: object, shape: Shape) -> Value:
        self.graph.set_inputs([*self.graph.inputs, value := Value(name)])
        record(value, dtype, shape)
        return value

    def _outer(self, value: Value) -> Value:
        return self._twins.get(value, value)

    def _fill(self) -> None:
        loop, inside, twins = self.loop, Builder(self.graph), dict(self._twins)
        for carry in loop.carries:  # carries that are equal from the start must stay recognizably so
            known = next((at for at, (other, _) in enumerate(self._states) if _agree(loop, carry, other)), None)
            self._state_of[carry.final] = len(self._states) if known is None else known
            if known is None:
                self._states.append((carry, self._input(carry.current.name, carry.initial.dtype, carry.initial.shape)))
        sources = [self._strip_of(part.source, 0, False) for part in loop.slices]
        inner = clone(loop, twins)
        assert isinstance(inner, Loop)
        starts = [self._states[self._state_of[carry.final]][1] for carry in loop.carries]
        inner.update(
            limit=inside.size(self._steps),
            carries=[carry._replace(initial=start) for carry, start in zip(inner.carries, starts, strict=True)],
            slices=[Slice(source, part.element) for part, source in zip(inner.slices, sources, strict=True)],
        )
        step = inner.body.append(Node("Add", [inner.index, self._start], [Value("step")]))
        inner.index.replace_with(step.output, keep=[step])
        sort_nodes(inner.body)
        self.graph.append(inner)
        self.graph.set_outputs([*(twins[carry.final] for carry, _ in self._states), *(s.stacked for s in inner.stacks)])
        infer_graph(self.graph)

    def _strip_of(self, value: Value, axis: int, backwards: bool) -> Value:
        node = value.producer
        if node and node in self._transparent:
            if node.op == "Transpose":
                order = permutation(node)
                return Builder(self.graph).transpose(self._strip_of(node.inputs[0], order[axis], backwards), order)
            if flipped_axis(node) == axis:
                return self._strip_of(node.inputs[0], axis, not backwards)
        rows = self._input(f"{value.name}_strip", value.dtype, replaced(value.shape, axis, self._steps))
        self._rows.append((rows, self._outer(value), axis, backwards))
        return rows

    @property
    def stacked(self) -> list[Value]:
        return self.graph.outputs[len(self._states) :]

    def repeat(self, most_steps: Value) -> dict[Value, Value]:
        """Builds the loop over strips, for at least one step. Returns what replaces the loop's results."""
        build, loop, one = self._build, self.loop, constant(1)
        total = build.size(loop.trips)
        length = _divided_up(build, total, _divided_up(build, total, most_steps))  # equal strips need the least padding
        starts = build.op("Range", constant(0), total, length)

        inside = Builder(self.graph)
        first = self._first
        for rows, source, axis, backwards in self._rows:
            places = inside.range(*((loop.trips - 1 - first, -1) if backwards else (first, 1)), self._steps)
            rows.replace_with(inside.op("Gather", source, places, axis=axis))
        nexts, stacked = self.graph.outputs[: len(self._states)], self.stacked
        places = inside.op("Range", constant(0), length, one)
        places = inside.op("Where", inside.op("Less", places, self._length), places, constant(0))
        padded = [inside.op("Gather", rows, places) for rows in stacked]
        assert length.item is not None
        self._length.replace_with(inside.size(minimum(length.item, loop.trips - first)))

        outer = Loop(build.size(maximum(starts.shape[0], 1)), self.graph, f"{loop.name}/blocks")
        outer.update(
            carries=[
                Carry(self._outer(carry.initial), state, following, Value(carry.final.name))
                for (carry, state), following in zip(self._states, nexts, strict=True)
            ],
            slices=[Slice(starts, self._start)],
        )
        strips = [outer.add_stack(rows) for rows in padded]
        sort_nodes(self.graph)
        build.add(outer)

        steps = build.unsqueeze(build.range(0, 1, loop.trips), [1])
        places = build.concat([build.op("Div", steps, length), build.op("Mod", steps, length)], 1)
        results = {loop.count: total} | {final: outer.carries[at].final for final, at in self._state_of.items()}
        for stack, rows in zip(loop.stacks, strips, strict=True):
            results[stack.stacked] = build.op("GatherND", rows, places)
        return results


def _agree(loop: Loop, carry: Carry, other: Carry) -> bool:
    return carry.current.dtype == other.current.dtype and is_twin(loop, carry, other)


def _divided_up(build: Builder, dividend: Value, divisor: Value) -> Value:
    return build.op("Div", build.op("Sub", build.op("Add", dividend, divisor), constant(1)), divisor)
