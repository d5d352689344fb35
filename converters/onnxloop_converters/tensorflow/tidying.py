"""Edits of the loaded graph that leave only data flow, so that what the outputs need can be read off its edges."""

from onnxloop.graph.ir import Graph, Node, Value, constant
from onnxloop.graph.loop import Loop
from onnxloop.passes.frames_order import DATAFLOW_DOMAIN
from onnxloop_converters.blocks.table import blaming

STACK_OPS = ("StackV2", "StackPushV2", "StackPopV2")
# They change state that later calls see, so they are needed, and unsupported, even where no output reads them.
_MUTATIONS = ("Assign", "ResourceScatter", "ResourceApply", "ResourceStridedSliceAssign", "ScatterUpdate")


def capture_invariants(graph: Graph) -> None:
    """What TensorFlow passes through a loop or a branch unchanged is read from outside, where more is known of it."""
    for node in graph.live_nodes():
        for body in node.bodies:
            capture_invariants(body)
        if isinstance(node, Loop):
            for position in reversed(range(len(node.carries))):
                if (carry := node.carries[position]).next is carry.current:
                    carry.current.replace_with(carry.initial)
                    carry.final.replace_with(carry.initial)
                    node.remove_carry(carry.current)
        elif node.bodies:
            for result, first, *others in zip(node.outputs, *(body.outputs for body in node.bodies), strict=True):
                if others and all(other is first for other in others):
                    result.replace_with(first)


Stacks = dict[Value, tuple[Value, Value]]  # from a handle to the list and the number of elements on it


def thread_stacks(graph: Graph, stacks: Stacks) -> None:
    """A stack, which pushes and pops change through its handle, becomes a list and a depth that loops carry."""
    pending, graph.nodes = graph.live_nodes(), []

    def emit(op: str, *inputs: Value, **attrs: int) -> Value:
        return graph.append(Node(op, inputs, [Value(node.name)], attrs, node.name, DATAFLOW_DOMAIN)).output

    for node in pending:
        with blaming(f"{node.op} {node.name!r}"):
            if node.op == "StackV2":
                empty = emit("EmptyTensorList", constant(-1), constant(-1), element_dtype=node.attrs["elem_type"])
                stacks[node.output] = empty, constant(0)
            elif node.op == "StackPushV2":
                (items, depth), pushed = stacks[node.inputs[0]], node.inputs[1]
                items = emit("TensorListSetItem", items, depth, pushed, resize_if_index_out_of_bounds=True)
                stacks[node.inputs[0]] = items, emit("AddV2", depth, constant(1))
                node.replace_with(pushed)
            elif node.op == "StackPopV2":
                items, depth = stacks[node.inputs[0]]
                stacks[node.inputs[0]] = items, (depth := emit("Sub", depth, constant(1)))
                node.replace_with(emit("TensorListGetItem", items, depth, constant(-1)))
            else:
                graph.append(node)
                if node.bodies:
                    _thread_through(node, stacks)


def _thread_through(node: Node, stacks: Stacks) -> None:
    used = {inner.input(0) for inner in node.walk() if inner.op in STACK_OPS}
    handles, inside = [handle for handle in stacks if handle in used], dict(stacks)
    if isinstance(node, Loop):
        carries = {handle: [node.add_carry(value) for value in stacks[handle]] for handle in handles}
        inside |= {handle: (items.current, depth.current) for handle, (items, depth) in carries.items()}
        thread_stacks(node.body, inside)
        for handle, (items, depth) in carries.items():
            node.set_next(items.current, inside[handle][0])
            node.set_next(depth.current, inside[handle][1])
            stacks[handle] = items.final, depth.final
        return
    for body in node.bodies:
        thread_stacks(body, inside := dict(stacks))
        body.set_outputs([*body.outputs, *(value for handle in handles for value in inside[handle])])
    stacks |= {handle: (Value("items"), Value("depth")) for handle in handles}
    node.set_outputs([*node.outputs, *(value for handle in handles for value in stacks[handle])])


def needed_values(graph: Graph) -> set[Value]:
    """What the outputs depend on, result by result through loops and branches. Assertions are not among it."""
    links: dict[Value, list[Value]] = {}
    pending = list(graph.outputs)
    for node in graph.walk():
        if isinstance(node, Loop):
            for carry in node.carries:
                links[carry.final] = [carry.current]
                links[carry.current] = [carry.initial, carry.next, carry.final, node.condition, node.proceed]
        elif node.bodies:
            for result, *returned in zip(node.outputs, *(body.outputs for body in node.bodies), strict=True):
                links[result] = [node.inputs[0], *returned]
        else:
            links |= dict.fromkeys(node.outputs, node.inputs)
            pending += node.outputs if node.op.startswith(_MUTATIONS) else []
    needed: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in needed:
            needed.add(value)
            pending += links.get(value, ())
    return needed
