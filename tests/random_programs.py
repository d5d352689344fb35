"""A hypothesis strategy for random ONNX programs made of loops."""

from dataclasses import dataclass

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import helper

from random_values import BOOL, DOUBLE, FLOAT, INT32, INT64, Scope, Shared, Value, low_bits

# The first is valid for every program. The others may not be, and in the last C broadcasts over B.
SIZES = [
    {"T": 5, "B": 3, "C": 3},
    {"T": 0, "B": 3, "C": 1},
    {"T": 1, "B": 1, "C": 1},
    {"T": 19, "B": 2, "C": 1},
    {"T": 2, "B": 0, "C": 1},
    {"T": 3, "B": 1, "C": 2},
]
# Operands that only fit where no step is taken, and lengths past the thresholds for blocks.
MORE_SIZES = [{"T": 0, "B": 3, "C": 2}, {"T": 70, "B": 5, "C": 5}, {"T": 300, "B": 1, "C": 1}]
# What the inputs call their axes: the truth, what broadcasts or only begins alike by one name, and nothing useful.
NAMINGS = [{}, {}, {"C": "B"}, {"C": "B", "U": "T"}, dict.fromkeys("BCTU", "None"), dict.fromkeys("BCTU")]
DEEPEST = 2


@dataclass(frozen=True)
class RandomProgram:
    model: onnx.ModelProto
    inputs: list[Value]
    extreme: set[Value]

    def __repr__(self):
        return onnx.printer.to_text(self.model)

    def feed(self, sizes):
        random, sizes = np.random.default_rng(sizes["T"]), sizes | {"U": sizes["T"] + 2}
        feed = {}
        for value in self.inputs:
            values = random.standard_normal([sizes.get(dim, dim) for dim in value.shape])
            values = {INT64: sizes["T"] * 2 // 3, BOOL: values > -0.5}.get(value.dtype, values)
            dtype = helper.tensor_dtype_to_np_dtype(value.dtype)
            if value in self.extreme:
                low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
                values = random.choice(np.array([high, high - 2, low, low + 1, 5, 5, -4], dtype), value.shape)
            feed[value.name] = np.asarray(values, dtype)
        return feed


@st.composite
def programs(draw, dtypes=(FLOAT, FLOAT, FLOAT, DOUBLE), hard=True):
    shared = Shared(draw, draw(st.sampled_from(dtypes)), hard)
    scope = Scope(shared)
    scope.values.append(scope.input(shared.dtype, scope.any_shape()))
    scope.compute(scope.pick([0, 1, 2]))
    results = []
    for _ in range(scope.pick([1, 1, 2])):
        results += scope.pick([add_loop, add_loop, add_scan])(scope, depth=1)
        scope.compute(scope.pick([0, 1]))
    results = [value for value in results if scope.pick([True, True, True, False])] + scope.values[-1:]
    # A double that has been through single precision is only as exact as a float.
    outputs = [scope.cast(value, shared.dtype) if value.dtype == DOUBLE else value for value in results]
    graph = graph_of(scope, [], outputs)
    names = scope.pick(NAMINGS) if hard else {}
    for value in shared.inputs:
        dims = [names.get(dim, dim) for dim in value.shape]
        graph.input.append(helper.make_tensor_value_info(value.name, value.dtype, dims))
    graph.initializer.extend(shared.initializers)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", scope.pick([18, 21]))])
    return RandomProgram(model, shared.inputs, shared.extreme)


@dataclass(frozen=True)
class Sequence(Value):
    def info(self):
        return helper.make_tensor_sequence_value_info(self.name, self.dtype, None)


def graph_of(scope, inputs, outputs):
    """Each output gets a node of its own, as ONNX Runtime needs."""
    copies = [type(value)(scope.emit("Identity", value).name, value.dtype, value.shape) for value in outputs]
    name = scope.fresh(FLOAT, (), "graph").name
    return helper.make_graph(scope.nodes, name, [value.info() for value in inputs], [value.info() for value in copies])


def insert(shape, axis, dim):
    return (*shape[:axis], dim, *shape[axis:])


def initial_states(scope):
    def initial():
        kind, shape = scope.pick(["input", "value", "zeros"]), scope.any_shape()
        if kind == "zeros":
            return scope.constant(np.zeros([dim for dim in shape if dim != "B"]), scope.shared.dtype)
        return scope.recent() if kind == "value" else scope.input(scope.shared.dtype, shape)

    return [initial() for _ in range(scope.pick([1, 2, 0, 3]))]


def sequence_input(scope, length):
    """A tensor with `length` along some axis, perhaps after some work outside the loop; and that axis."""
    shape = scope.pick([scope.any_shape(), scope.any_shape(), (), ("B",)])
    axis = scope.pick(range(len(shape) + 1))
    source = scope.input(scope.shared.dtype, insert(shape, axis, length))
    return (scope.emit("Tanh", source) if scope.coin() else source), axis, shape


def fill_body(body, depth, step):
    for _ in range(body.pick([2, 1, 3])):
        body.compute(body.pick([1, 2, 3]))
        kind = body.pick([None, None, None, add_if, add_if, add_loop, add_scan] if depth < DEEPEST else [None, add_if])
        if kind is add_if:
            add_if(body, step)
        elif kind:
            kind(body, depth + 1)


def next_state(body, state, states):
    kind = body.pick(["squash", "decay", "sum", "max", "replace", "other"])
    if kind == "other":
        return body.pick([other for other in states if (other.dtype, other.shape) == (state.dtype, state.shape)])
    update = body.fit(body.recent(), state)
    if kind == "replace":
        return body.emit("Expand", body.emit("Tanh", update), body.emit("Shape", state), shape=state.shape)
    if kind in ("sum", "max"):
        return body.emit("Add" if kind == "sum" else "Max", state, body.emit("Tanh", update))
    kept = body.emit("Mul", state, body.emit("Sigmoid", body.partner(state)))
    if kind == "decay":
        return body.emit("Add", kept, body.emit("Tanh", update))
    return body.emit("Tanh", body.emit("Add", kept, update))


def add_if(scope, step):
    kind = scope.pick(["data", "flag", "step", "again"])
    if kind == "again" and scope.conditions:
        condition = scope.pick(scope.conditions)
        condition = scope.emit("Not", condition) if scope.coin() else condition
    elif kind == "step" and step:
        condition = scope.emit("Equal", scope.emit("Mod", step, scope.constant(2)), scope.constant(0), dtype=BOOL)
    else:
        condition = scope.input(BOOL, ()) if kind == "flag" else scope.decide(scope.recent())
    scope.conditions.append(condition)
    like, branches = scope.recent(), {}
    for name in ("then_branch", "else_branch"):
        branch = Scope(scope.shared, scope.values)
        branch.conditions += scope.conditions
        branch.compute(branch.pick([1, 0, 2]))
        if branch.pick([False] * 5 + [True]):
            add_if(branch, step)
        result = branch.emit(branch.pick(["Add", "Mul"]), like, branch.fit(branch.recent(), like))
        branches[name] = graph_of(branch, [], [branch.pick([result, result, like])])
    scope.values.append(scope.emit("If", condition, dtype=like.dtype, shape=like.shape, **branches))
    if scope.pick([False, False, False, True]):
        scope.compute(scope.pick([0, 1]))
        add_if(scope, step)


def add_scan(scope, depth):
    length, initials = scope.pick(["T", 4, 1]), initial_states(scope)
    sources = [sequence_input(scope, length) for _ in range(scope.pick([1, 2]))]
    states = [scope.fresh(value.dtype, value.shape) for value in initials]
    items = [scope.fresh(source.dtype, shape) for source, _, shape in sources]
    body = Scope(scope.shared, [*scope.values, *states, *items])
    fill_body(body, depth, None)
    updates = [next_state(body, state, states) for state in states]
    row = body.pick([body.recent(), *updates])
    axis = scope.pick(range(len(row.shape) + 1))
    finals = [scope.fresh(value.dtype, value.shape) for value in initials]
    stack = scope.fresh(row.dtype, insert(row.shape, axis, length))
    node = helper.make_node(
        "Scan",
        [value.name for value in initials] + [source.name for source, _, _ in sources],
        [value.name for value in (*finals, stack)],
        body=graph_of(body, states + items, [*updates, row]),
        num_scan_inputs=len(sources),
        scan_input_axes=[axis for _, axis, _ in sources],
        scan_input_directions=[int(scope.coin()) for _ in sources],
        scan_output_axes=[axis],
        scan_output_directions=[int(scope.coin())],
    )
    scope.nodes.append(node)
    scope.values += ([] if length == "T" else [stack]) + finals
    return [*finals, stack]


def read_step(scope, body, step, trips, length):
    """One step's part of a new input, indexed in one of the ways that exporters use."""
    kind = body.pick(["forward", "reversed", "negative", "offset", "slice"])
    longer = "U" if length == "T" else length + 2
    source, axis, shape = sequence_input(scope, longer if kind == "offset" or body.pick([0, 0, 1]) else length)
    if kind == "slice":
        start = body.unsqueeze(step, 0)
        end = body.emit("Add", start, body.constant([1]))
        return body.emit("Slice", source, start, end, body.constant([axis]), shape=insert(shape, axis, 1))
    if kind == "reversed":
        step = body.emit("Sub", body.emit("Sub", trips, body.constant(1)), step)
    elif kind == "negative":
        step = body.emit("Sub", body.constant(-1), step)
    elif kind == "offset":
        step = body.emit("Add", step, body.constant(body.pick([1, 2, -1])))
    return body.emit("Gather", source, step, shape=shape, axis=axis)


def accumulate(scope, body, step, length):
    """A carry that collects rows: its initial value, its body input and its body output."""
    row, kind = body.recent(), body.pick(["sequence", "concat", "scatter", "count", "tally", "packed"])
    if kind in ("tally", "packed"):
        return tally(scope, body, step, length, row) if kind == "tally" else packed(scope, body, row)
    if kind == "count":
        count = body.fresh(body.pick([INT64, INT32]), ())
        more = body.cast(body.decide(row), count.dtype) if body.coin() else body.constant(2, count.dtype)
        start = scope.extreme(count.dtype, ()) if body.shared.hard and body.coin() else scope.constant(1, count.dtype)
        body.values.append(low_bits(body, count, row.dtype))
        return start, count, body.emit("Add", count, more)
    if kind == "sequence":
        empty, rows = (Sequence(body.fresh(FLOAT, ()).name, row.dtype, row.shape) for _ in range(2))
        scope.nodes.append(helper.make_node("SequenceEmpty", [], [empty.name], dtype=row.dtype))
        return empty, rows, Sequence(body.emit("SequenceInsert", rows, row).name, row.dtype, row.shape)
    if kind == "concat":
        axis = body.pick(range(len(row.shape) + 1))
        rows = body.fresh(row.dtype, insert(row.shape, axis, "grown"))
        parts = [rows, body.unsqueeze(row, axis)][:: body.pick([1, 1, -1])]
        initial = scope.input(row.dtype, insert(row.shape, axis, body.pick([0, 1, 2])))
        return initial, rows, body.emit("Concat", *parts, shape=rows.shape, axis=axis)
    buffer = body.fresh(row.dtype, (length, *row.shape))
    index = body.unsqueeze(body.unsqueeze(step, 0), 0)
    return scope.input(row.dtype, buffer.shape), buffer, body.emit("ScatterND", buffer, index, body.unsqueeze(row, 0))


def history(scope, body):
    """A carry that grows and that the body reads back: its initial value, its body input, and the axis."""
    shape = body.any_shape()
    axis = body.pick(range(len(shape) + 1))
    initial = scope.input(scope.shared.dtype, insert(shape, axis, body.pick([1, 2, "U"])))
    rows = body.fresh(initial.dtype, insert(shape, axis, "grown"))
    body.values += [read_back(body, rows, axis) for _ in range(body.pick([1, 2]))]
    return initial, rows, axis


def read_back(body, rows, axis):
    kind, shape = body.pick(["mean", "attend", "row", "window", "length"]), rows.shape[:axis] + rows.shape[axis + 1 :]
    if kind == "row":
        return body.emit("Gather", rows, body.constant(body.pick([-1, 0])), shape=shape, axis=axis)
    if kind == "length":
        length = body.emit("Gather", body.emit("Shape", rows, dtype=INT64), body.constant(axis), shape=())
        return body.emit("Sin", body.cast(length, rows.dtype))
    if kind == "window":
        start, end = body.pick([(-3, 2**63 - 1), (0, 2)])
        rows = body.emit("Slice", rows, body.constant([start]), body.constant([end]), body.constant([axis]))
    if kind == "attend":
        rows = body.emit("Mul", rows, body.emit("Softmax", rows, axis=axis))
    return body.reduce("ReduceSum" if kind == "attend" else "ReduceMean", rows, [axis], keep=False)


def extend(body, rows, axis, depth=0):
    """`rows` and some more: always or in a branch, at either end, and the old ones changed or not."""
    kind = body.pick(["append", "append", "in front", "changed", *["branch", "twice"] * (depth < DEEPEST)])
    if kind == "twice":
        return extend(body, extend(body, rows, axis, depth + 1), axis, DEEPEST)
    if kind == "branch":
        condition, branches = body.decide(body.recent()), {}
        for name in ("then_branch", "else_branch"):
            branch = Scope(body.shared, body.values)
            branches[name] = graph_of(branch, [], [extend(branch, rows, axis, depth + 1) if body.coin() else rows])
        return body.emit("If", condition, dtype=rows.dtype, shape=rows.shape, **branches)
    last = body.emit("Gather", rows, body.constant(-1), shape=rows.shape[:axis] + rows.shape[axis + 1 :], axis=axis)
    row = body.unsqueeze(body.emit("Tanh", body.emit("Sub", last, body.fit(body.recent(), last))), axis)
    parts = [body.emit("Tanh", rows) if kind == "changed" else rows, row]
    return body.emit("Concat", *(parts[::-1] if kind == "in front" else parts), shape=rows.shape, axis=axis)


def tally(scope, body, step, length, row):
    """A buffer of integers that the body fills and also reduces, as a decoder does to find its end."""
    marks = body.cast(body.exceeds(row), INT32)
    room = "T" if length == "T" else length + body.pick([0, 2])
    template = scope.emit("Shape", scope.input(FLOAT, (room, *row.shape)), dtype=INT64)
    initial = scope.emit("Expand", scope.constant(body.pick([0, 1]), INT32), template, shape=(room, *row.shape))
    buffer = body.fresh(INT32, initial.shape)
    filled = body.emit("ScatterND", buffer, body.unsqueeze(body.unsqueeze(step, 0), 0), body.unsqueeze(marks, 0))
    shifted = body.emit("Add", body.pick([filled, buffer]), body.constant(3, INT32))
    total = body.reduce(body.pick(["ReduceMax", "ReduceMin", "ReduceSum"]), shifted, [0], body.coin())
    body.values.append(body.emit("Sin", body.cast(total, row.dtype)))
    return initial, buffer, filled


def packed(scope, body, row):
    """Two states in one tensor."""
    axis = body.pick(range(len(row.shape) + 1))
    both = body.fresh(row.dtype, insert(row.shape, axis, 2))
    first, second = (body.emit("Gather", both, body.constant(at), shape=row.shape, axis=axis) for at in (0, -1))
    parts = [body.unsqueeze(body.emit("Tanh", body.emit("Add", second, row)), axis), body.unsqueeze(first, axis)]
    return scope.input(row.dtype, both.shape), both, body.emit("Concat", *parts, shape=both.shape, axis=axis)


def trip_count(scope):
    """The count, and a length that is no shorter."""
    kind = scope.pick(["length", "length", "input", "constant"])
    if kind == "constant":
        count = scope.pick([3, 1, 4])
        return scope.constant(count), count
    if kind == "input":
        return scope.input(INT64, ()), "T"
    shape = scope.emit("Shape", scope.input(FLOAT, ("T",)), dtype=INT64)
    return scope.emit("Gather", shape, scope.constant(0), shape=()), "T"


def add_loop(scope, depth):
    kind = scope.pick(["counted", "counted", "no condition", "early exit", "while", *["far bound"] * scope.shared.hard])
    (trips, length), initials = trip_count(scope), initial_states(scope)
    step, going = scope.fresh(INT64, (), "step"), scope.fresh(BOOL, (), "going")
    states = [scope.fresh(value.dtype, value.shape) for value in initials]
    body = Scope(scope.shared, [*scope.values, *states])
    body.steps.append(step)
    if body.pick([False, False, True]):
        body.values.append(body.emit("Sin", body.cast(step, scope.shared.dtype)))
    body.values += [read_step(scope, body, step, trips, length) for _ in range(body.pick([1, 2, 0]))]
    histories = [history(scope, body) for _ in range(body.pick([0, 0, 1, 0, 2]))]
    fill_body(body, depth, step)
    updates = [next_state(body, state, states) for state in states]
    body.values += updates
    carries = list(zip(initials, states, updates, strict=True))
    carries += [(initial, rows, extend(body, rows, axis)) for initial, rows, axis in histories]
    carries += [accumulate(scope, body, step, length) for _ in range(body.pick([0, 1, 2]))]
    rows = [body.recent() for _ in range(body.pick([1, 0, 2]) or int(not carries))] + body.masked[:1]

    first, go_on = scope.constant(True, BOOL), going
    if kind == "early exit":
        go_on = body.emit("Or", body.decide(body.recent()), body.emit("Less", step, body.constant(1), dtype=BOOL))
    elif kind == "while":
        counter = body.fresh(INT64, ())
        carries.append((scope.constant(0), counter, body.emit("Add", counter, body.constant(1))))
        first = scope.emit("Less", scope.constant(0), trips, dtype=BOOL)
        go_on = body.emit("Less", carries[-1][2], trips, dtype=BOOL)
    elif kind == "far bound":
        counter = body.fresh(body.pick([INT32, INT64]), ())
        start = scope.extreme(counter.dtype, ()) if body.coin() else scope.constant(0, counter.dtype)
        stride = body.constant(body.pick([1, 2, -1]), counter.dtype)
        carries.append((start, counter, body.emit("Add", counter, stride)))
        test, bound = body.pick(["Less", "LessOrEqual", "Greater"]), scope.extreme(counter.dtype, ())
        first = scope.emit(test, start, bound, dtype=BOOL) if body.coin() else first
        go_on = body.emit(test, carries[-1][2], bound, dtype=BOOL)

    finals = [type(state)(scope.fresh(FLOAT, ()).name, state.dtype, state.shape) for _, state, _ in carries]
    stacks = [scope.fresh(row.dtype, ("steps", *row.shape)) for row in rows]
    controls = ["" if kind == "while" else trips.name, "" if kind == "no condition" else first.name]
    graph = graph_of(body, [step, going, *(c[1] for c in carries)], [go_on, *(c[2] for c in carries), *rows])
    inputs, outputs = controls + [c[0].name for c in carries], [value.name for value in finals + stacks]
    scope.nodes.append(helper.make_node("Loop", inputs, outputs, body=graph))
    if (
        length != "T" and kind != "far bound"
    ):  # only these are never empty, and the shape of an empty stack is not defined
        scope.values += [
            scope.reduce("ReduceMean", stack, [0], keep=False) for stack in stacks[: len(rows) - len(body.masked[:1])]
        ]
    scope.values += finals[: len(states)]
    return [join(scope, value) if isinstance(value, Sequence) else value for value in finals] + stacks


def join(scope, rows):
    axis = scope.pick(range(len(rows.shape) + 1))
    if rows.shape and scope.coin():
        return scope.emit("ConcatFromSequence", rows, shape=("steps", *rows.shape[1:]), axis=0)
    return scope.emit("ConcatFromSequence", rows, shape=insert(rows.shape, axis, "steps"), axis=axis, new_axis=1)
