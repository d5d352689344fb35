"""A sliced input that is far larger than what it is computed from is computed in the step.

loop(slice Exp(dt[T,D,1] * A[D,N]))   ->   loop(slice dt) { Exp(row * A) }
"""

from onnxloop.graph.ir import Node, Value
from onnxloop.graph.loop import Loop
from onnxloop.graph.symbolic import Dim, estimate, product, symbols
from onnxloop.memory.liveness import reads_shape_only
from onnxloop.ops.builder import Builder
from onnxloop.ops.elementwise import is_elementwise
from onnxloop.ops.layout import permutation
from onnxloop.ops.table import UnknownError, is_pure, operator_of, replaced
from onnxloop.passes.motion.batch_inputs import LARGE_GROWTH, is_large
from onnxloop.passes.rewriting import Context

_MOST_NODES = 32

Rows = tuple[Value, int]  # a tensor, and the axis along which it has one row for each step


def sink_producers(loop: Loop, build: Builder, context: Context) -> None:
    plans = {}
    for source, element in loop.slices:
        if element.shape is not None and is_large(element.shape):
            try:
                plans[element] = _plan(loop, source)
            except UnknownError:
                continue
    while kept := [element for element, plan in plans.items() if _has_other_readers(loop, plan, plans)]:
        context.declined(loop, f"'{kept[0].name}' is far larger than its inputs, but is needed for all steps elsewhere")
        del plans[kept[0]]
    step = _Step(loop, build, {rows: axes for plan in plans.values() for rows, axes in plan.items()})
    for source, element in loop.slices:
        if element in plans:
            element.replace_with(step.row(source, 0))
            context.done(loop, "moved a producer that is far larger than its inputs into the step")
    loop.update(slices=[part for part in loop.slices if part.element not in plans])


Plan = dict[Rows, list[int | None]]  # what moves, with the axis of steps in each input of its node


def _plan(loop: Loop, source: Value) -> Plan:
    """All that is as large as `source` moves, back to inputs that are far smaller."""
    plan: Plan = {}
    pending, full = [(source, 0)], _row_size(source, 0)
    while pending:
        value, axis = rows = pending.pop()
        size, node = _row_size(value, axis), value.producer
        if rows in plan or size * LARGE_GROWTH <= full:
            continue
        if size < full or len(plan) == _MOST_NODES or not node or node.graph is not loop.graph:
            raise UnknownError("it does not come from small inputs")
        plan[rows] = _input_axes(node, axis, loop.trips)
        pending += [(x, at) for x, at in zip(node.inputs, plan[rows], strict=True) if at is not None]
    if not plan:
        raise UnknownError("it is empty")
    return plan


def _row_size(value: Value, axis: int) -> int:
    return estimate(product(replaced(value.shape, axis)))


def _input_axes(node: Node, axis: int, steps: Dim) -> list[int | None]:
    shape = node.output.shape
    if node.bodies or len(node.outputs) > 1 or not is_pure(node) or any(x.shape is None for x in node.inputs if x):
        raise UnknownError("it is not a plain operator")
    if shape[axis] != steps or any(symbol.origin[0] is node.output for symbol in symbols(*shape)):
        raise UnknownError("its shape is not known")
    if node.op == "Transpose":
        return [permutation(node)[axis]]
    if is_elementwise(node):
        places = [axis - len(shape) + x.rank if x else -1 for x in node.inputs]
        axes = [at if at >= 0 and x.shape[at] != 1 else None for x, at in zip(node.inputs, places, strict=True)]
    else:
        axes = [_only_axis(x, steps) if x else None for x in node.inputs]
        with_weights = node.op in ("Conv", "Gather", "Gemm", "MatMul") and None in axes[:2]  # better batched
        mixed = any(at is not None and operator_of(node).mixes(node, i, at) for i, at in enumerate(axes))
        if with_weights or mixed or _only_axis(node.output, steps) != axis:
            raise UnknownError("it does not treat the steps apart")
    if all(at is None for at in axes) or any(
        at is not None and x.shape[at] != steps for x, at in zip(node.inputs, axes, strict=True)
    ):
        raise UnknownError("an input may be broadcast over the steps")
    return axes


def _only_axis(value: Value, steps: Dim) -> int | None:
    """The one axis that can be that of the steps, judging by its size."""
    named = symbols(steps)
    axes = [at for at, size in enumerate(value.shape) if size == steps or named & symbols(size)]
    if len(axes) > 1 or symbols(*value.dims or ()) or (not named and symbols(*value.shape) and not axes):
        raise UnknownError("the axis of the steps is ambiguous")
    return axes[0] if axes else None


def _has_other_readers(loop: Loop, plan: Plan, plans: dict[Value, Plan]) -> bool:
    moving = {value.producer for other in plans.values() for value, _ in other}
    staying = {*loop.inputs[: 2 + len(loop.carries)], *(source for source, row in loop.slices if row not in plans)}
    return any(
        value in staying or not (user is loop or user in moving or (isinstance(user, Node) and reads_shape_only(user)))
        for value, _ in plan
        for user in value.users
    )


class _Step:
    def __init__(self, loop: Loop, outside: Builder, plan: Plan):
        self.loop, self.outside, self.inside, self.plan = loop, outside, Builder(loop.body), plan
        self.rows: dict[Rows, Value] = {}

    def row(self, value: Value, axis: int) -> Value:
        if (value, axis) not in self.rows:
            self.rows[value, axis] = self._compute(value, axis)
        return self.rows[value, axis]

    def _compute(self, value: Value, axis: int) -> Value:
        node, inside = value.producer, self.inside
        if node is None or (value, axis) not in self.plan:
            return self.loop.add_slice(self.outside.move_axis(value, axis, 0))
        pairs = list(zip(node.inputs, self.plan[value, axis], strict=True))
        inputs = [x if at is None else self.row(x, at) for x, at in pairs]
        if node.op == "Transpose":
            order = permutation(node)
            return inside.transpose(inputs[0], [at - (at > order[axis]) for at in replaced(order, axis)])
        if is_elementwise(node):
            for position, (x, at) in enumerate(pairs):
                if x and at is None and (place := axis - value.rank + x.rank) >= 0:
                    inputs[position] = self.outside.squeeze(x, [place])
            return inside.like(node, inputs)[0]
        inputs = [x if at is None else inside.unsqueeze(x, [at]) for x, (_, at) in zip(inputs, pairs, strict=True)]
        return inside.squeeze(inside.like(node, inputs)[0], [axis])
