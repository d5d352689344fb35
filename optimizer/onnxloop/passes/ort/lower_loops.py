"""The loop view becomes ONNX again: a Scan where that is possible, else a Loop.

ONNX Runtime's Scan raises on zero steps, so one that may have none sits behind an If.
On CUDA a Loop waits for the device at every step and uploads its index, so there even a loop without slices is a Scan.
"""

from onnxloop.graph.ir import ABSENT, TENSOR, Graph, Node, Value, constant, is_plain
from onnxloop.graph.loop import UNLIMITED, Loop
from onnxloop.graph.order import sort_nodes
from onnxloop.graph.scalar import BOOL, FLOAT32, INT64
from onnxloop.ops.builder import Builder
from onnxloop.ops.emitter import BROADCAST_SIZE
from onnxloop.ops.infer import infer_graph, record
from onnxloop.passes.loops.zero_trip_guards import NO_STEPS
from onnxloop.passes.ort.near_weights import bring_weights_near
from onnxloop.passes.ort.workarounds import work_around_optimizer
from onnxloop.passes.rewriting import settle
from onnxloop.provider.table import HOST_INPUTS


def lower_loops(graph: Graph, device: str = "cpu") -> None:
    """The facts stay as they were proven on the view; do not infer again."""
    infer_graph(graph)
    loops = [node for node in graph.walk() if isinstance(node, Loop)]
    for loop in loops:
        _prepare(loop, device)
    for scope in dict.fromkeys(loop.graph for loop in loops):
        sort_nodes(scope)
    infer_graph(graph)
    for loop in loops:
        build = Builder(loop.graph)
        position = loop.graph.nodes.index(loop)
        later, loop.graph.nodes = loop.graph.nodes[position + 1 :], loop.graph.nodes[:position]
        if device == "cuda" and not loop.slices:
            _count_on_device(loop)
        (_as_scan if loop.slices else _as_loop)(loop, build)
        loop.graph.nodes += later
    _spell_broadcast_sizes(graph)
    work_around_optimizer(graph)
    bring_weights_near(graph)


def _spell_broadcast_sizes(graph: Graph) -> None:
    nodes = [node for node in graph.walk() if node.op == BROADCAST_SIZE and not node.domain]
    for node in nodes:
        first, second = node.inputs
        node.op = "Where"
        node.set_inputs([Builder(node.graph).op("Equal", first, constant(1)), second, first])
    for scope in dict.fromkeys(node.graph for node in nodes):
        sort_nodes(scope)


def _fits_scan(loop: Loop) -> bool:
    return (
        loop.counted
        and all(loop.keeps_shape(carry) and carry.current.type == TENSOR for carry in loop.carries)
        and all(loop.body.outer_shape(stack.element) is not None for stack in loop.stacks)
        and all(value.shape is not None and value.dtype is not None for value in loop.body.inputs + loop.body.outputs)
    )


def _prepare(loop: Loop, device: str) -> None:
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
    elif device == "cuda" and loop.limit.item != UNLIMITED:
        if not loop.slices:
            loop.add_slice(outside.full((loop.trips, 0), 0, INT64))  # empty rows count the steps
        for value in loop.body.inputs[1:]:
            if not value.users and is_plain(value.dtype):  # unread, it would go to the host at every step
                loop.add_stack(inside.repeat(value, 0))
    settle(loop)


def _count_on_device(loop: Loop) -> None:
    """Readers on the device take the step from a carry."""
    on_host = [node for node in loop.index.outputs if loop.index in map(node.input, HOST_INPUTS.get(node.op, ()))]
    on_host += [node for node in loop.index.outputs if node.op == "Marker"]  # a kernel reads it as a size
    if len(on_host) < len(loop.index.users):
        counter = loop.add_carry(constant(0), "step")
        record(counter.current, INT64, ())
        record(counter.final, INT64, ())
        loop.index.replace_with(counter.current, keep=on_host)
        loop.set_next(counter.current, Builder(loop.body).op("Add", counter.current, constant(1)))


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
        some, none = Graph(build.opset, name="some_steps"), Graph(build.opset, name=NO_STEPS)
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
    body, running = loop.body, Value("running")
    record(running, BOOL, ())
    stacks, always_runs = loop.stacks, loop.always_runs
    limit = ABSENT if loop.limit.item == UNLIMITED else loop.limit
    body.set_inputs([loop.index, running, *body.inputs[1:]])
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
