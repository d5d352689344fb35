"""Programs for Paddle 1.8: `recurrent`, its gradient, and the ops that later versions renamed."""

import paddle.fluid as fluid
from paddle.fluid import layers as L
from specs import case, floats, ints, raw

STEPS = ({"B": 2, "T": 1}, {"B": 3, "T": 5})
SEQUENCE, STATE = floats("T", "B", 3), floats("B", 3)


def recurrent(inputs, initials, step, reverse=False):
    """`step` maps the slices and the states to the outputs and the next states."""
    rnn = L.StaticRNN()
    with rnn.step():
        states = [rnn.memory(init=initial) for initial in initials]
        outputs, following = step(*map(rnn.step_input, inputs), *states)
        for state, value in zip(states, following):  # noqa: B905
            rnn.update_memory(state, value)
        rnn.output(*outputs)
    fluid.default_main_program().current_block().ops[-1]._set_attr("reverse", reverse)
    return rnn()


def elman(x, h):
    h = L.fc([x, h], 3, act="tanh")
    return [h], [h]


def leaky(x, h):
    h = L.tanh(x * h + x)
    return [h], [h]


def with_gradients(loss):
    fluid.backward.append_backward(loss)
    block = fluid.default_main_program().global_block()
    sources = [name for name, value in block.vars.items() if value.persistable or value.is_data]
    return [loss, *(block.var(name + "@GRAD") for name in sources if block.has_var(name + "@GRAD"))]


@case(SEQUENCE, STATE, sizes=STEPS)
def both_directions(x, h):
    return recurrent([x], [h], elman), recurrent([x], [h], elman, reverse=True)


@case(SEQUENCE, SEQUENCE, sizes=STEPS)
def no_states(x, y):
    return recurrent([x, y], [], lambda a, b: ([a * b, L.argmax(a, 1)], []))


@case(floats("T", 4, "B", 3), STATE, sizes=STEPS)
def nested(x, h):
    def sentence(words, h):
        h = L.fc(L.reduce_mean(recurrent([words], [h], leaky, reverse=True), 0), 3)
        return [h], [h]

    return [recurrent([x], [h], sentence)]


@case(SEQUENCE, floats(1, 3), sizes=STEPS)
def broadcast_state(x, h):
    return [recurrent([x], [h], lambda x, h: ([L.reduce_sum(h, 0)], [x + h]))]


@case(STATE, ints(1, high="T"), sizes=STEPS)
def while_with_array(h, n):
    i = L.fill_constant([1], "int64", 0)
    states, going = L.array_write(h, i), L.less_than(i, n)
    with L.While(going).block():
        following = L.concat([L.array_read(states, i), h])
        L.array_write(following, L.increment(i), states)
        L.less_than(i, n, cond=going)
    return [*L.tensor_array_to_tensor(states, 0), L.array_length(states)]


@case(SEQUENCE, STATE, sizes=STEPS, training=True)
def train_elman(x, h):
    return with_gradients(L.mean(L.square(recurrent([x], [h], elman))))


@case(ints("T", "B", 1), SEQUENCE, STATE, STATE, sizes=STEPS, training=True)
def train_two_states(labels, x, h, c):
    def step(x, h, c):
        gate, update = L.split(L.fc(L.concat([x, h], 1), 6), 2, 1)
        c = L.sigmoid(gate) * c + L.relu(update) / (L.exp(h) + 1)
        h = L.tanh(L.matmul(L.softmax(c), L.create_parameter([3, 3], "float32"), transpose_y=True))
        return [c, h], [h, c]

    _, y = recurrent([x], [h, c], step, reverse=True)
    return with_gradients(L.mean(L.softmax_with_cross_entropy(L.reshape(y, [-1, 3]), L.reshape(labels, [-1, 1]))))


@case(ints("T", "B", 1, high=5), STATE, sizes=STEPS, training=True)
def train_stacked(ids, h):
    x = L.embedding(ids, [5, 3], padding_idx=0)
    low = recurrent([x], [h], elman)
    high = recurrent([L.layer_norm(low, begin_norm_axis=2)], [h], elman, reverse=True)
    outputs = with_gradients(L.reduce_sum(L.slice(L.transpose(high * low, [1, 0, 2]), [2], [0], [2])))
    return [*outputs, low]


@case(floats("T", 2, "B", 3), STATE, sizes=STEPS, training=True)
def train_nested(x, h):
    def sentence(words, h):
        h = L.fc(L.reduce_mean(recurrent([words], [h], leaky), 0), 3)
        return [h], [h]

    return with_gradients(L.mean(L.square(recurrent([x], [h], sentence))))


@case(floats("B", 3, 4), floats(3), floats(4, 2), ints("B", 1))
def renamed_operators(x, y, w, ids):
    yield from (L.elementwise_add(x, y, 1), L.elementwise_mul(x, L.reshape(y, [3, 1]), 1), L.mul(x, w, 2), L.mean(x))
    yield from (L.matmul(x, w, alpha=0.5), L.matmul(y, y), L.flatten(x, 2), L.expand(x, [1, 2, 1]), *L.topk(x, 2))
    yield from (L.reduce_sum(x), L.reduce_max(y, 0), L.reduce_mean(x, [1, 2]), L.one_hot(ids, 3), L.reverse(x, 1))
    yield from (L.embedding(ids, [3, 2], padding_idx=1), L.fill_constant_batch_size_like(x, [2, -1], "int64", 3, 0, 1))
    yield from (L.zeros_like(x), L.ones_like(x), L.l2_normalize(x, 1), L.relu6(x * 4, 5), L.swish(x, 2), L.argmax(y))
    yield from (
        L.hard_swish(x * 3, 5, 4, 2),
        L.slice(y, [0], [1], [2]),
        y[1],
        L.cumsum(x, 1, True, True),
        L.brelu(x, 0, 1),
    )
    yield from (L.cross_entropy(L.softmax(x[:, 0]), ids), L.cross_entropy(L.softmax(x), L.abs(x), soft_label=True))
    yield from (
        L.sigmoid_cross_entropy_with_logits(x, L.abs(x) * 0.5),
        L.size(x),
        L.squeeze(L.slice(y, [0], [0], [1]), []),
    )
    yield from (
        L.expand_as(L.reshape(y, [1, 3, 1]), x),
        L.increment(L.reduce_sum(y), in_place=False),
        L.gather(x, ids % 2),
    )
    yield from (
        L.dropout(x, 0.25, is_test=True),
        L.pow(L.abs(x), 1.5),
        L.fc(x, 2, 1),
        L.round(x),
        L.Print(y, summarize=0),
    )
    yield from (raw("reshape", {"X": x}, shape=[0, -1]), raw("transpose", {"X": x}, axis=[1, 0, 2]))
    yield from (L.elementwise_floordiv(ids * -3 + 1, ids * 0 + 4), L.elementwise_mod(ids * -3 + 1, ids * 0 + 4))
    yield L.reduce_sum(L.cast(ids, "int32"))
    yield from (raw("unsqueeze", {"X": x}, axes=[1]), raw("flatten", {"X": x}, axis=2))
    yield raw("fc", {"Input": x, "W": w, "Bias": w[0]}, in_num_col_dims=2, activation_type="relu")


@case(floats("B", 4, "T", 3), floats(4))
def renamed_image_operators(x, y):
    yield from (
        L.pad2d(x, [1, 0, 2, 1], "reflect"),
        L.pad2d(x, [0, 1, 1, 0], pad_value=2),
        L.affine_channel(x, y, y * 2),
    )
    yield from (
        L.resize_bilinear(x, [3, 4]),
        L.resize_nearest(x, scale=2),
        L.resize_nearest(x, [3, 4], align_corners=False),
    )
    yield from (L.resize_bilinear(x, scale=1.5, align_corners=False, align_mode=0), L.shuffle_channel(x, 2))
    yield from (L.pool2d(x, global_pooling=True), L.batch_norm(x, is_test=True), L.prelu(x, "channel"))


@case(floats("B", 6), floats("B", 2))
def gru_step(x, h):
    yield L.gru_unit(x, h, 6)[0]
    yield L.gru_unit(x, h, 6, origin_mode=True, activation="relu")[0]
    yield from L.lstm_unit(x, h, h * 2, forget_bias=1.0)
