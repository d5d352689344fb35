"""The gradient of what every step reads is a sum over the steps. Most of that work waits until after the loop.

loop { total += h^T @ g }            ->   loop { stack g };  hs^T @ gs
loop { total += ReduceSum(g) }       ->   loop { total += g };  ReduceSum(total)
loop { total += Scatter(0, i, g) }   ->   loop { stack i, g };  Scatter(0, is, gs)
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from onnxloop.gradient.sums import total
from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import record
from onnxloop.ops.layout import Reshaping, permutation
from onnxloop.ops.table import axis_of, operator_of
from onnxloop.ops.terms import Part, Term
from onnxloop.passes.rewriting import size_of
from onnxloop.passes.sequences import concatenated

Later = Callable[[], Term]  # builds a tensor once the backward loop is in place
_MOST_GROWTH = 16  # of the operands of one step over their sum; beyond this, stacking them costs too much
_SMALL = 2**16  # elements a step


class StepSums:
    def __init__(self, forward: Loop, backward: Loop, build: Builder):
        self.forward, self.backward, self.build = forward, backward, build
        self.inside = Builder(backward.body)
        self.stored: dict[Value, Value] = {}  # values at all steps that exist before the backward loop
        # Inner loops have collected their products already, and stacking those would multiply the memory.
        self.innermost = not any(isinstance(node, Loop) for node in forward.body.walk())

    def rows(self, value: Value) -> Later:
        """A value of the draft at all steps, in the order of the forward loop."""
        if node := self._view(value):
            source = self.rows(node.inputs[0])
            if node.op == "Transpose":
                return lambda: source().transpose([0, *(axis + 1 for axis in permutation(node))])
            return lambda: source().reshape((self.forward.trips, *value.shape))
        stacked = self.backward.add_stack(value)
        return lambda: Term(self.stored.get(value) or self.build.flip(stacked), self.build)

    def totals(self, parts: Mapping[Value, Sequence[Part]]) -> list[tuple[Value, Later]]:
        found: list[tuple[Value, Later]] = []
        rest: dict[Value, list[Part]] = {value: [] for value in parts}
        for rule in self._collected, self._reduced:  # a bias can then use the rows that a product has stacked
            for value, own in parts.items():
                rest[value] = []
                for part in own:
                    if later := isinstance(part, Term) and self._through_views(part.value, rule):
                        found.append((value, later))
                    else:
                        rest[value].append(part)
            parts = dict(rest)
        return found + [
            (value, self._carried(total(own, value, self.inside).value)) for value, own in rest.items() if own
        ]

    def _is_steady(self, value: Value) -> bool:
        """Whether it is computed anew at each step, in the same shape."""
        bodies = self.forward.body, self.backward.body
        return value.graph in bodies and all(body.outer_shape(value) is not None for body in bodies)

    def _view(self, value: Value) -> Node | None:
        node = value.producer
        views = node and (value.made_by("Transpose") or isinstance(operator_of(node), Reshaping))
        return node if node and views and self._is_steady(value) and self._is_steady(node.inputs[0]) else None

    def _through_views(self, value: Value, rule: Callable[[Value], Later | None]) -> Later | None:
        if not (node := self._view(value)):
            return rule(value) if self._is_steady(value) else None
        if not (source := self._through_views(node.inputs[0], rule)):
            return None
        order, shape = node.op == "Transpose" and permutation(node), value.shape
        return lambda: source().transpose(order) if order else source().reshape(shape)

    def _collected(self, value: Value) -> Later | None:
        """A product, or a scatter into zeros, of the operands of all steps."""
        if not (node := value.made_by("Gemm", "MatMul", "ScatterElements")) or not self.innermost:
            return None
        scatters = node.op == "ScatterElements"
        operands = node.inputs[scatters:]
        if not all(map(self._is_steady, operands)):
            return None
        if sum(map(size_of, operands)) > max(_MOST_GROWTH * size_of(value), _SMALL):
            return None
        if scatters and node.attrs.get("reduction") == "add":
            positions, updates = (partial(self._joined, self.rows(x), axis_of(node, 0)) for x in operands)
            return partial(
                lambda axis, shape: updates().scattered(positions().value, axis, shape), axis_of(node, 0), value.shape
            )
        if scatters or [x.rank for x in operands] != [2, 2]:
            return None
        inner = [0 if node.attrs.get("transA") else 1, 1 if node.attrs.get("transB") else 0]
        left, right = (
            partial(self._by_inner_axis, self.rows(x), axis) for x, axis in zip(operands, inner, strict=True)
        )
        return lambda: left().op("Gemm", right(), transA=1)

    def _joined(self, rows: Later, axis: int) -> Term:
        return Term(concatenated(rows().value, axis, self.build), self.build)

    def _by_inner_axis(self, rows: Later, axis: int) -> Term:
        return self._joined(lambda: rows().transpose([0, 1 + axis, 2 - axis]), 0)

    def _reduced(self, value: Value) -> Later | None:
        """Summing over the batch last keeps its rows independent, so that kernels can share them among threads."""
        if any(value is stack.element for stack in self.backward.stacks):
            rows = self.rows(value)
            return lambda: rows().sum([0], keepdims=0)
        if not (node := value.made_by("ReduceSum")) or not self._is_steady(x := node.inputs[0]):
            return None
        source, axes, shape = (
            self._through_views(x, self._reduced) or self._carried(x),
            node.inputs[1].ints,
            value.shape,
        )
        return lambda: source().sum(axes or []).reshape(shape)

    def _carried(self, value: Value) -> Later:
        carry = self.backward.add_carry(total([], value, self.build).value, "total")
        record(carry.current, value.dtype, value.shape)
        self.backward.set_next(carry.current, self.inside.op("Add", carry.current, value))
        return lambda: Term(carry.final, self.build)
