"""The loop view becomes ONNX again: a Scan where that is possible, else a Loop.

ONNX Runtime's Scan raises on zero steps, so one that may have none sits behind an If.
"""

from onnxloop.graph.ir import ABSENT, TENSOR, Graph, Node, Value, constant, is_plain
from onnxloop.graph.loop import UNLIMITED, Loop
from onnxloop.graph.order import sort_nodes
from onnxloop.graph.scalar import BOOL, FLOAT32
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer_graph, record
from onnxloop.passes.pitfalls import avoid_pitfalls
from onnxloop.passes.rewriting import settle


def lower_loops(graph: Graph) -> None:
    """The facts stay as they were proven on the view; do not infer again."""
    infer_graph(graph)
    loops = [node for node in graph.walk() if isinstance(node, Loop)]
    for loop in loops:
        _prepare(loop)
    infer_graph(graph)
    for loop in loops:
        build = Builder(loop.graph)
        position = loop.graph.nodes.index(loop)
        later, loop.graph.nodes = loop.graph.nodes[position + 1 :], loop.graph.nodes[:position]
        (_as_scan if loop.slices else _as_loop)(loop, build)
        loop.graph.nodes += later
    avoid_pitfalls(graph)


def _fits_scan(loop: Loop) -> bool:
    return (
        loop.counted
        and bool(loop.slices)
        and all(loop.keeps_shape(carry) and carry.current.type == TENSOR for carry in loop.carries)
        and all(loop.body.outer_shape(stack.element) is not None for stack in loop.stacks)
        and all(value.shape is not None and value.dtype is not None for value in loop.body.inputs + loop.body.outputs)
    )


def _prepare(loop: Loop) -> None:
    """Leave only what the target operator has: a Loop has no slices, and neither has a count."""
    outside, inside = Builder(loop.graph), Builder(loop.body)
    if loop.count.users and loop.counted:
        loop.count.replace_with(outside.size(loop.trips))
    if loop.count.users or not (loop.carries or loop.stacks):  # ONNX wants an output
        counter = loop.add_carry(constant(0), "count")
        loop.set_next(counter.current, inside.op("Add", loop.index, constant(1)))
        loop.count.replace_with(counter.final)
    if not _fits_scan(loop):
        for source, element in loop.slices:
            element.replace_with(inside.op("Gather", source, loop.index))
        loop.update(slices=[])
    sort_nodes(loop.graph)
    settle(loop)


def _twin(value: Value) -> Value:
    twin = Value(value.name)
    twin.dtype, twin.shape, twin.inferred = value.dtype, value.shape, True
    return twin


def _as_scan(loop: Loop, build: Builder) -> None:
    if loop.index.users:  # a Scan has none; it goes this late because the shapes were proven from it
        step = loop.add_slice(build.range(0, 1, loop.trips))
        record(step, loop.index.dtype, ())
        loop.index.replace_with(step)
    body, results = loop.body, loop.outputs[1:]
    carries, stacks, operands, always_runs, trips = (
        loop.carries,
        loop.stacks,
        loop.inputs[2:],
        loop.always_runs,
        loop.trips,
    )
    attrs = {"body": body, "num_scan_inputs": len(loop.slices)}
    body.set_inputs(body.inputs[1:])
    body.set_outputs(body.outputs[1:])
    scan = Node("Scan", operands, results if always_runs else map(_twin, results), attrs, loop.name)
    scan.notes = loop.notes
    if always_runs:
        build.graph.append(scan)
    else:
        some, none = Graph(build.opset, name="some_steps"), Graph(build.opset, name="no_steps")
        some.set_outputs(some.append(scan).outputs)
        runs = build.op("Greater", loop.limit, constant(0))
        build.graph.append(Node("If", [runs], results, {"then_branch": some, "else_branch": none}))
        empties = [_no_rows(element, Builder(none)) for element, _ in stacks]
        none.set_outputs([carry.initial for carry in carries] + empties)
        for value in none.outputs[len(carries) :]:  # branches that disagree on a size make ONNX Runtime warn
            value.shape = (trips, *value.shape[1:])
    loop.remove()


def _no_rows(element: Value, build: Builder) -> Value:
    dtype = element.dtype if is_plain(element.dtype) else FLOAT32  # ONNX Runtime cannot expand bfloat16
    return build.cast(build.full((0, *element.shape), 0, dtype), element.dtype)


def _as_loop(loop: Loop, build: Builder) -> None:
    body, going = loop.body, Value("going")
    record(going, BOOL, ())
    stacks, always_runs = loop.stacks, loop.always_runs
    limit = ABSENT if loop.limit.item == UNLIMITED else loop.limit
    body.set_inputs([loop.index, going, *body.inputs[1:]])
    node = Node("Loop", [limit, *loop.inputs[1:]], loop.outputs[1:], {"body": body}, loop.name)
    node.notes = loop.notes
    loop.remove()
    build.graph.append(node)
    for element, stacked in stacks:
        shape = body.outer_shape(element)
        if not always_runs and shape and not all(isinstance(size, int) for size in shape) and build.sees(*shape):
            # After zero steps, ONNX Runtime gives every symbolic axis the size 0.
            exact = build.op("Reshape", stacked, build.vector((0, *shape)))
            exact.shape = stacked.shape
            stacked.replace_with(exact, keep=exact.inputs)
