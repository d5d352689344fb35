"""The gradient of what every step reads is a sum over the steps. Most of that work waits until after the loop.

loop { total += h^T @ g }            ->   loop { stack g };  hs^T @ gs
loop { total += ReduceSum(g) }       ->   loop { total += g };  ReduceSum(total)
loop { total += Scatter(0, i, g) }   ->   loop { stack i, g };  Scatter(0, is, gs)
"""

from collections.abc import Callable, Mapping, Sequence

from onnxloop.gradient.sums import Parts, total
from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import record
from onnxloop.ops.layout import Reshaping, permutation
from onnxloop.ops.table import axis_of, known_ints, operator_of
from onnxloop.ops.terms import Part, Term
from onnxloop.passes.loops.sequences import concatenated
from onnxloop.passes.rewriting import size_of

Later = Callable[[], Term]  # builds a tensor once the backward loop is in place
_MOST_GROWTH = 16  # of the operands of one step over their sum; beyond this, stacking them costs too much
_SMALL = 2**16  # elements a step
_COLLECTED = "/over_steps"  # ends the name of a product or a scatter for all steps of a loop


class StepSums:
    def __init__(self, forward: Loop, backward: Loop, build: Builder):
        self.forward, self.backward, self.build = forward, backward, build
        self.inside = Builder(backward.body)
        self.stored: dict[Value, Value] = {}  # values at all steps that exist before the backward loop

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
        for rule in self._collected, self._reduced:  # a bias can then use the rows that a product has stacked
            rest = Parts(list)
            for value, own in parts.items():
                for part in own:
                    if later := isinstance(part, Term) and self._through_views(part.value, rule):
                        found.append((value, later))
                    else:
                        rest[value].append(part)
            parts = rest
        return found + [(value, self._carried(total(own, value, self.inside).value)) for value, own in parts.items()]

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
        node = value.made_by("Gemm", "MatMul", "ScatterElements")
        if not node or node.name.endswith(_COLLECTED):  # stacking an inner loop's rows would multiply the memory
            return None
        scatters = node.op == "ScatterElements"
        operands = node.inputs[scatters:]
        if not all(map(self._is_steady, operands)):
            return None
        if sum(map(size_of, operands)) > max(_MOST_GROWTH * size_of(value), _SMALL):
            return None
        if scatters:
            return self._scatter(node) if node.attrs.get("reduction") == "add" else None
        return self._product(node) if [x.rank for x in operands] == [2, 2] else None

    def _scatter(self, node: Node) -> Later:
        axis, shape = axis_of(node, 0), node.output.shape
        positions, updates = map(self.rows, node.inputs[1:])
        return lambda: self._named(_joined(updates(), axis).scattered(_joined(positions(), axis).value, axis, shape))

    def _product(self, node: Node) -> Later:
        left, right = map(self.rows, node.inputs)
        turned = [not node.attrs.get("transA"), bool(node.attrs.get("transB"))]  # so that the summed axis comes first

        def product() -> Term:
            pairs = zip((left(), right()), turned, strict=True)
            a, b = (_joined(x.transpose([0, 2, 1]) if turn else x, 0) for x, turn in pairs)
            return self._named(a.op("Gemm", b, transA=1))

        return product

    def _named(self, result: Term) -> Term:
        assert result.value.producer
        result.value.producer.name = self.backward.name + _COLLECTED
        return result

    def _reduced(self, value: Value) -> Later | None:
        """Summing over the batch last keeps its rows independent, so that kernels can share them among threads."""
        if any(value is stack.element for stack in self.backward.stacks):
            rows = self.rows(value)
            return lambda: rows().sum([0], keepdims=0)
        if not (node := value.made_by("ReduceSum")) or not self._is_steady(x := node.inputs[0]):
            return None
        source = self._through_views(x, self._reduced) or self._carried(x)
        axes, shape = known_ints(node.inputs[1]), value.shape
        return lambda: source().sum(axes).reshape(shape)

    def _carried(self, value: Value) -> Later:
        carry = self.backward.add_carry(total([], value, self.build).value, "total")
        record(carry.current, value.dtype, value.shape)
        self.backward.set_next(carry.current, self.inside.op("Add", carry.current, value))
        return lambda: Term(carry.final, self.build)


def _joined(rows: Term, axis: int) -> Term:
    return rows.of(concatenated(rows.value, axis, rows.build))
