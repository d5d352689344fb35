"""ONNX's Loop and Scan become the one loop view.

Scan(h0, x; axis 1, reversed)   ->   loop(limit = x.shape[1]; carry h0; slice Transpose(Flip(x)))
"""

import numpy as np

from onnxloop.graph.ir import Graph, Node, Value, constant
from onnxloop.graph.loop import UNLIMITED, Carry, Loop, Slice, Stack
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer, record
from onnxloop.passes.loops.zero_trip_guards import drop_guard
from onnxloop.passes.rewriting import Context, after, settle


def name_loops(graph: Graph) -> None:
    """Reports refer to loops by name, so each gets one of its own."""
    taken: set[str] = set()
    for number, node in enumerate(n for n in graph.walk() if n.op in ("Loop", "Scan") and not n.domain):
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op}_{number}"
        taken.add(node.name)


def raise_loops(graph: Graph, context: Context) -> None:
    """Outermost first, since a body's shapes are only inferred once its loop is raised."""
    pending, graph.nodes = graph.live_nodes(), []
    build = Builder(graph)
    for node in pending:
        holder = node
        if node.op == "Loop" and not node.domain:
            holder = _from_loop(node, build)
        elif node.op == "Scan" and not node.domain and _ranks_suffice(node):
            _assume_first_shapes(holder := _from_scan(node, build))
        else:
            build.add(node)
        for body in holder.bodies:
            raise_loops(body, context)
            infer(holder)
        if holder is not node and node.op == "Scan":
            assert isinstance(holder, Loop)
            _place_scan_outputs(node, holder, build)
        elif node.op == "Scan" and not node.domain:
            context.declined(node, "the rank of a scanned input or output is unknown")
        drop_guard(holder, build)


def _take_over(node: Node, limit: Value) -> tuple[Loop, list[Value], list[Value], list[Value]]:
    """A new loop on the node's body, with the body's former inputs and outputs, and the node's results."""
    body = node.attrs["body"]
    inputs, outputs = body.inputs, body.outputs
    loop = Loop(limit, body, node.name)
    loop.notes = node.notes
    results = [value or Value("unused") for value in node.outputs]
    results += [Value("unused") for _ in range(len(outputs) - (node.op == "Loop") - len(results))]
    node.remove()
    return loop, inputs, outputs, results


def _declared_shape(value: Value, default: tuple[int, ...]) -> tuple[int, ...]:
    tensor = value.declared.type.tensor_type if value.declared else None
    return (1,) * len(tensor.shape.dim) if tensor is not None and tensor.HasField("shape") else default


def _from_loop(node: Node, build: Builder) -> Loop:
    limit = build.scalar(node.inputs[0]) if node.input(0) else constant(UNLIMITED)
    condition = build.scalar(node.inputs[1]) if node.input(1) else constant(True, bool)
    initials = node.inputs[2:]
    loop, (step, running, *currents), (proceed, *returned), results = _take_over(node, limit)
    carries = list(map(Carry, initials, currents, returned, results))
    stacks = list(map(Stack, returned[len(carries) :], results[len(carries) :]))
    # ONNX Runtime obeys the body's condition even where the loop has no condition input.
    loop.update(condition=condition, proceed=proceed, carries=carries, stacks=stacks)
    loop.graph = build.graph
    running.replace_with(constant(np.ones(_declared_shape(running, ())), bool))
    inside = Builder(loop.body)
    step.replace_with(inside.unsqueeze(loop.index, range(len(_declared_shape(step, ())))))
    settle(loop)
    if loop.proceed.shape != ():  # only the first element counts
        loop.update(proceed=inside.op("Gather", inside.op("Reshape", loop.proceed, constant([-1])), constant(0)))
    after(loop, build)
    return loop


def _ranks_suffice(node: Node) -> bool:
    """Whether the scanned axes can be moved to the front."""
    if any(value.shape is None for value in node.inputs[-node.attrs["num_scan_inputs"] :]):
        return False
    if not any(node.attrs.get("scan_output_axes", ())):
        return True
    returned = node.attrs["body"].outputs[len(node.inputs) - node.attrs["num_scan_inputs"] :]
    return all(_declared_rank(value) is not None for value in returned)


def _declared_rank(value: Value) -> int | None:
    shape = _declared_shape(value, (0,))
    return None if shape == (0,) else len(shape)


def _from_scan(node: Node, build: Builder) -> Loop:
    count = node.attrs["num_scan_inputs"]
    initials, scanned = node.inputs[:-count], node.inputs[-count:]
    axes = [axis % x.rank for axis, x in zip(node.attrs.get("scan_input_axes", [0] * count), scanned, strict=True)]
    steps = scanned[0].shape[axes[0]]
    sources = [
        build.rows(x, axis, steps - 1, -1, steps) if backwards else build.rows(x, axis, 0, 1, steps)
        for x, axis, backwards in zip(scanned, axes, node.attrs.get("scan_input_directions", [0] * count), strict=True)
    ]
    loop, inputs, returned, results = _take_over(node, build.size(steps))
    loop.update(
        carries=list(map(Carry, initials, inputs, returned, results)),
        slices=list(map(Slice, sources, inputs[len(initials) :])),
        stacks=list(map(Stack, returned[len(initials) :], results[len(initials) :])),
    )
    after(loop, build)
    return loop


def _assume_first_shapes(loop: Loop) -> None:
    """A Scan's states keep their shapes. Inference cannot show that while a loop in the body is not raised yet."""
    for carry in loop.carries:
        if carry.current.shape is None:
            record(carry.current, carry.initial.dtype, carry.initial.shape)


def _place_scan_outputs(node: Node, loop: Loop, build: Builder) -> None:
    defaults = [0] * len(loop.stacks)
    layouts = zip(
        node.attrs.get("scan_output_axes", defaults), node.attrs.get("scan_output_directions", defaults), strict=True
    )
    for (element, stacked), (axis, backwards) in zip(loop.stacks, layouts, strict=True):
        start = len(build.graph.nodes)
        result = build.flip(stacked) if backwards else stacked
        if axis:  # ONNX Runtime holds a Scan to its declared rank
            order = list(range(1, (_declared_rank(element) or 0) + 1))
            order.insert(axis % (len(order) + 1), 0)
            result = build.transpose(result, order)
        stacked.replace_with(result, keep=build.graph.nodes[start:])
