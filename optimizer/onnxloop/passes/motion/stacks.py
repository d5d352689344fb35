"""A loop stacks only what is read.

loop { stack f(h) }[-1]         ->   f(loop { carry h })
loop { stack y }[:, :, 0:4]     ->   loop { stack y[:, 0:4] }
"""

from onnxloop.analysis.steps import only_reader
from onnxloop.analysis.views import one_row
from onnxloop.graph.clone import clone
from onnxloop.graph.ir import Constant, Node, Value, constant, is_plain
from onnxloop.graph.loop import Loop, Stack
from onnxloop.graph.order import ancestors
from onnxloop.graph.symbolic import symbols
from onnxloop.ops.builder import Builder
from onnxloop.ops.layout import permutation, windows
from onnxloop.ops.table import axis_of, is_pure, known_ints, replaced, succeeds
from onnxloop.passes.motion.batch_outputs import narrows
from onnxloop.passes.rewriting import Context, after, size_of


def trim_stacks(loop: Loop, build: Builder, context: Context) -> None:
    for stack in loop.stacks:
        reader, order = only_reader(stack.stacked), list(range(len(stack.stacked.shape or ())))
        if reader and order and reader.op == "Transpose":
            order, reader = list(permutation(reader)), only_reader(reader.output)
        if not reader or not order or reader.op not in ("Gather", "Slice") or reader.output.shape is None:
            continue
        if reader.inputs[0] is not stack.stacked and reader.inputs[0].producer not in stack.stacked.users:
            continue
        if _keep_last(loop, stack, reader, order, build):
            context.done(loop, "kept only the last row of an output")
            return
        if _narrow(loop, stack, reader, order, build):
            context.done(loop, "stacked only the part of an output that is read")
            return


def _keep_last(loop: Loop, stack: Stack, reader: Node, order: list[int], build: Builder) -> bool:
    axis, taken = order.index(0), one_row(reader)
    if not taken or taken[0] != axis or taken[1] not in (-1, loop.trips - 1):
        return False
    if reader.op == "Slice" and not loop.always_runs:  # after no steps, a Gather fails but a Slice is empty
        return False
    recurrent = ancestors(loop.body, [loop.proceed, *(carry.next for carry in loop.carries)])
    needed = ancestors(loop.body, [stack.element]) - recurrent
    tail = [node for node in loop.body.live_nodes() if not needed.isdisjoint(node.outputs)]
    tail = tail if all(is_pure(node) and recurrent.isdisjoint(node.outputs) for node in tail) else []
    made = {value for node in tail for value in node.outputs}
    read = dict.fromkeys([*(value for node in tail for value in node.reads()), stack.element])
    border = [value for value in read if value.graph is loop.body and value not in made]
    if not all(is_plain(x.dtype) and x.shape is not None and build.sees(*x.shape) for x in border):
        return False
    twins = {value: _at_last_step(loop, value, build) for value in border}
    loop.update(stacks=[other for other in loop.stacks if other != stack])
    after(loop, build)
    for node in tail:
        build.add(clone(node, twins))
    row = build.transpose(twins.get(stack.element, stack.element), [at - 1 for at in replaced(order, axis)])
    _replace(reader, build.unsqueeze(row, range(axis, axis + reader.output.rank - row.rank)), stack)
    return True


def _at_last_step(loop: Loop, value: Value, build: Builder) -> Value:
    for source, element in loop.slices:
        if element is value:
            return build.op("Gather", source, constant(-1))
    if known := [carry.final for carry in loop.carries if carry.next is value]:
        return known[0]
    carry = loop.add_carry(build.full(value.shape, 0, value.dtype), f"last_{value.name}")
    loop.set_next(carry.current, value)
    return carry.final


def _narrow(loop: Loop, stack: Stack, reader: Node, order: list[int], build: Builder) -> bool:
    if not all(isinstance(value, Constant) for value in reader.inputs[1:] if value):
        return False
    rows, part, inside = reader.inputs[0], stack.element, Builder(loop.body)
    if not narrows(part, size_of(reader.output) * size_of(part) // max(size_of(rows), 1)):
        return False
    dropped = []
    if reader.op == "Gather":
        axis, places = axis_of(reader, 0), reader.inputs[1]
        if not order[axis] or places.rank > 1:
            return False
        dropped = [] if places.rank else [axis]
        cuts = [("Gather", [constant(known_ints(places))], {"axis": order[axis] - 1})]
    elif succeeds(windows, reader):
        taken = {axis: window for axis, window in windows(reader).items() if window != (0, 1, rows.shape[axis])}
        if not all(order[a] and w.step > 0 and not symbols(w.start, w.size) for a, w in taken.items()):
            return False
        bounds = [(start, start + step * size, order[axis] - 1, step) for axis, (start, step, size) in taken.items()]
        cuts = [("Slice", [constant([number]) for number in numbers], {}) for numbers in bounds]
    else:
        return False
    for op, operands, attrs in cuts:
        part = inside.op(op, part, *operands, **attrs)
    narrowed = loop.add_stack(part)
    loop.update(stacks=[other for other in loop.stacks if other != stack])
    _replace(reader, after(loop, build).squeeze(build.transpose(narrowed, order), dropped), stack)
    return True


def _replace(reader: Node, result: Value, stack: Stack) -> None:
    reader.replace_with(result)
    for view in stack.stacked.outputs:
        view.remove()
