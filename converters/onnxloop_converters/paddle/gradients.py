"""Gradient ops. `X_grad` is the vector-Jacobian product of what `X` became, and `recurrent_grad` the opposite Scan.

Paddle runs a gradient block inside the saved scope of its forward step. Here the backward body first reads the forward
body's values directly; those that it turns out to need are then stacked, and all others die within their step.
"""

from collections.abc import Collection

from onnxloop.gradient import backpropagate
from onnxloop.gradient.saving import needs, recompute
from onnxloop.graph.ir import Graph, Value
from onnxloop.graph.loop import Loop
from onnxloop.graph.order import descendants, sort_nodes
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer
from onnxloop.ops.table import UnknownError, is_pure
from onnxloop_converters.paddle.program import EMPTY, GRAD, Op
from onnxloop_converters.paddle.recurrent import loop_of, state_names
from onnxloop_converters.paddle.scope import TABLE, Scope, Trace
from onnxloop_converters.toolkit.control import scan
from onnxloop_converters.toolkit.tensors import shape_of, with_shape

_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Transpose")


def _forward(scope: Scope, op: Op) -> tuple[Op, Trace]:
    if op.forward is None or op.forward not in scope.shared.traces:
        raise UnknownError("its forward op has not run")
    return op.forward, scope.shared.traces[op.forward]


def _zeros(build: Builder, like: Value) -> Value:
    return build.full(shape_of(like), 0, like.dtype)


@TABLE.register(GRAD)
def _vector_jacobian_product(scope: Scope, op: Op) -> None:
    forward, trace = _forward(scope, op)
    seeds = {}
    for slot, names in forward.outputs.items():
        for name, seed in zip(names, op.inputs.get(f"{slot}{GRAD}", ()), strict=False):
            if seed in scope.values and isinstance(result := trace.results.get(name), Value):  # else it is zero
                seeds[result] = with_shape(scope.build, scope.tensor(seed), shape_of(result))
    wrt = {
        name: operand
        for slot, operands in trace.operands.items()
        for name, operand in zip(op.outputs.get(f"{slot}{GRAD}", ()), operands, strict=False)
        if name in op.wanted
    }
    scope.assign(wrt, backpropagate(trace.nodes, seeds, list(wrt.values()), scope.build))


@TABLE.register("recurrent_grad")
def _recurrent_grad(scope: Scope, op: Op) -> None:
    forward, trace = _forward(scope, op)
    (forward_loop,) = trace.nodes
    assert isinstance(forward_loop, Loop)
    previous, following = state_names(forward)
    if set(following) & set(forward.outputs["outputs"]):
        raise UnknownError("a state is also an output, whose gradient Paddle would drop")

    def wanted(slot: str) -> dict[str, str]:
        """From each gradient's name outside to its forward variable."""
        pairs = zip(op.outputs.get(slot + GRAD, ()), op.inputs.get(slot, ()), strict=False)
        return {outer: name for outer, name in pairs if outer in op.wanted}

    inputs, parameters = wanted("inputs"), wanted("parameters")
    pairs = zip(forward.outputs["outputs"], op.inputs.get("outputs" + GRAD, ()), strict=False)
    seeds = {name + GRAD: scope.tensor(outer) for name, outer in pairs if outer in scope.values}
    starts = [*trace.operands["initial_states"], *map(scope.tensor, parameters.values())]
    bodies: list[Builder] = []

    def step(build: Builder, carried: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        bodies.append(build)
        states, sums = carried[: len(previous)], carried[len(previous) :]
        bound = dict(zip([*seeds, *(name + GRAD for name in following)], [*rows[1:], *states], strict=True))
        for name, value in [*bound.items(), *zip(parameters, sums, strict=True)]:
            value.name = name
        inside = scope.inner(build, bound, trace.results)
        inside.run(op.blocks[0])

        def gradient(name: str) -> Value:
            if name + GRAD not in inside.values.maps[0]:
                return _zeros(build, inside.tensor(name))
            return with_shape(build, inside.tensor(name + GRAD), shape_of(inside.tensor(name)))

        sums = [build.op("Add", total, gradient(name)) for total, name in zip(sums, parameters.values(), strict=True)]
        return [*map(gradient, previous), *sums], list(map(gradient, inputs.values()))

    sequences = [trace.operands["inputs"][0], *seeds.values()]  # the first counts the steps
    zeros = [_zeros(scope.build, start) for start in starts]
    reverse = not forward.attrs.get("reverse", False)
    finals, stacks = scan(scope.build, zeros, sequences, step, reverse, f"recurrent_grad:{forward.name}")
    _save_steps(forward_loop, loop_of(bodies[0]), scope.build)
    firsts = zip(op.outputs.get("initial_states" + GRAD, ()), finals[: len(previous)], strict=False)
    scope.values.update({name: final for name, final in firsts if name != EMPTY})
    scope.assign([*parameters, *inputs], [*finals[len(previous) :], *stacks])


def drop_identities(graph: Graph, kept: Collection[object] = ()) -> None:
    """They only told the operands of a differentiated op apart."""
    for node in list(graph.walk()):
        if node.op == "Identity" and node.output not in kept:
            node.replace_with(node.inputs[0])


def _save_steps(forward: Loop, backward: Loop, build: Builder) -> None:
    """Stack what the backward body reads of the forward one. Views and what no step changes are made again instead."""
    drop_identities(forward.body)
    needed = needs(forward.body, backward.body)
    random = [value for node in forward.body.live_nodes() if not is_pure(node) for value in node.outputs]
    varying = descendants(forward.body, [*forward.body.inputs, *random])
    stored = {part.element: part.source for part in forward.slices}
    saved: dict[Value, None] = {}
    pending = needed[::-1]
    while pending:
        if (value := pending.pop()) in varying:
            if view := value.made_by(*_VIEWS):
                pending += view.inputs
            else:
                saved[value] = None
    stored |= {value: forward.add_stack(value) for value in saved if value not in stored}
    infer(forward)
    restored = {value: backward.add_slice(build.flip(stored[value])) for value in saved}
    for value, row in restored.items():
        row.name = value.name
    recompute(forward.body, backward.body, needed, restored)
    infer(backward)
    sort_nodes(build.graph)
