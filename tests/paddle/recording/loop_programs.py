"""Programs with loops, branches and tensor arrays, for Paddle 2 and 3."""

from paddle.jit.dy2static.program_translator import convert_to_static
from paddle.static.nn import cond, while_loop
from paddle.tensor import array_length, array_read, array_write, create_array
from paddle.tensor.manipulation import tensor_array_to_tensor
from specs import case, floats, ints

import paddle as p
from paddle import nn

STEPS = ({"B": 2, "T": 1}, {"B": 3, "T": 6})
TRIPS = tuple({"B": 2, "T": 7, "N": n, "N+1": n + 1} for n in (0, 1, 6))
COUNT = ints(1, low="N", high="N+1")


def zero():
    return p.zeros([1], "int64")


@case(floats("B", 3), COUNT, sizes=TRIPS)
def swapping_states(x, n):
    _, a, b = while_loop(lambda i, a, b: i < n, lambda i, a, b: [i + 1, b * 1, p.tanh(a + b)], [zero(), x * 1, x * 2])
    return a, b


@case(floats("B", 3), COUNT, sizes=TRIPS)
def nested_loops(x, n):
    def outer(i, h):
        _, h = while_loop(lambda j, h: j < i, lambda j, h: [j + 1, p.sin(h) + x], [zero(), h * 1])
        return [i + 1, cond(h.sum() > 0, lambda: h - 1, lambda: cond(i > 2, lambda: h * 2, lambda: h + 1))]

    return while_loop(lambda i, h: i < n, outer, [zero(), x * 1])


@case(floats("B", 3))
def branches(x):
    yield from cond(p.shape(x)[0] > 2, lambda: (x[:1] * 2, x.sum()), lambda: (x + 1, x.max()))
    yield cond(x.mean() > 0, lambda: p.full([2], 1.0), lambda: x[0, :2])


@case(floats("B", 3), COUNT, sizes=TRIPS)
def array_as_state(x, n):
    def step(i, states):
        following = i + 1
        array_write(p.tanh(array_read(states, i) + x), following, states)
        return [following, states]

    i, states = while_loop(lambda i, states: i < n, step, [zero(), array_write(x, zero())])
    yield from (array_read(states, i), array_length(states), tensor_array_to_tensor(states, 1)[0])
    yield tensor_array_to_tensor(states, 0, use_stack=True)[0]


@case(floats("B", 3), COUNT, sizes=TRIPS, versions=(2,))
def array_of_growing_rows(x, n):
    def step(i, rows):
        array_write(p.concat([array_read(rows, i // 2), x[:1]]), array_length(rows), rows)
        array_write(array_read(rows, zero()) * 0.5, zero(), rows)
        return [i + 1, rows]

    _, rows = while_loop(lambda i, rows: i < n, step, [zero(), array_write(x, zero())])
    return tensor_array_to_tensor(rows, 0)[:1]


@case(floats("B", 3))
def array_out_of_order(x):
    rows = create_array("float32")
    for position in (2, 0, 1, 0):
        x = x * 2
        array_write(x, zero() + position, rows)
    return [tensor_array_to_tensor(rows, 2, use_stack=True)[0], rows[1], p.concat(rows[1:])]


@case(floats("B", "T", 3), sizes=STEPS)
def python_list(x):
    def run(x):
        h, rows = x[:, 0], []
        for t in range(p.shape(x)[1]):
            h = p.tanh(h + x[:, t])
            rows.append(h)
        return p.stack(rows, 1), p.concat(rows), rows[-1]

    return convert_to_static(run)(x)


@case(floats("B", "T", 3))
def popping(x):
    def run(x):
        rows = []
        for t in range(p.shape(x)[1]):
            rows.append(x[:, t] * 2)
        return rows.pop(), rows.pop(0), p.stack(rows)

    return convert_to_static(run)(x)


@case(floats("B", "T", 3))
def breaking(x):
    def run(x):
        total, kept = p.zeros_like(x[:, 0]), [x[:, 1]]
        for t in range(p.shape(x)[1]):
            total = total * 0.5 + x[:, t]
            if t % 2 == 0:
                kept.append(total)
            if x[0, t, 0] > 1.5:
                break
        return total, p.concat(kept, 1)

    return convert_to_static(run)(x)


@case(floats("B", "T", 3), sizes=STEPS)
def cell_in_a_loop(x):
    y, h = nn.RNN(nn.GRUCell(3, 4), is_reverse=True)(x)
    return y, h
