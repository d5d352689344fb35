"""The cases with control flow."""

from record_cases import case, each, raw, v1
from tensorflow_archives import f32, i32

import tensorflow as tf


def control_flow(form):
    """Each program, as Enter and Switch with TensorArray, as functions with TensorList, or as those lowered."""
    x, w = f32(5, 3), f32(3, 3) / 2
    sizes = [[x], [x[:1]], [x[:0]]]

    def add(name, function, *feeds, **options):
        case(f"{name}_{form}", function, *feeds, form=form, **options)

    def repeat(count, step, *states, **options):
        return tf.while_loop(lambda i, *_: i < count, lambda i, *s: (i + 1, *step(i, *s)), (0, *states), **options)[1:]

    def array(size=0, **options):
        return tf.TensorArray(tf.float32, size, clear_after_read=False, **options)

    def nested(x):
        def outer(i, total):
            def inner(j, total):
                return [
                    tf.cond(x[j, 0] > 0, lambda: repeat(j, lambda _, t: [t * 0.5 + x[i]], total)[0], lambda: -total)
                ]

            return repeat(i, inner, total)

        return repeat(tf.shape(x)[0], outer, tf.ones(3))

    def conds(x, p, q):
        a, b = tf.cond(
            p, lambda: (x + 1, tf.constant(1)), lambda: (tf.cond(q, lambda: x, lambda: x * 3), tf.constant(2))
        )
        return tf.cond(p, lambda: tf.cond(p, lambda: a * 2, lambda: a * 5), lambda: a - 1), b

    def appended(x):
        def step(i, kept, count):
            return tf.cond(x[i, 0] > 0, lambda: (kept.write(count, x[i]), count + 1), lambda: (kept, count))

        return repeat(tf.shape(x)[0], step, array(dynamic_size=True, element_shape=[3]), 0)[0].stack()

    def ragged(x):
        (pieces,) = repeat(
            tf.shape(x)[0], lambda i, a: [a.write(i, x[: i + 1])], array(tf.shape(x)[0], infer_shape=False)
        )
        return pieces.concat(), pieces.read(0), pieces.size()

    def arrays(x, at):
        filled = array(6, element_shape=[3]).scatter(at, x[:2]).write(0, x[4])
        pieces = array(2, infer_shape=False).split(x, [2, 3])
        grown = array(dynamic_size=True).write(2, x[0])
        return filled.stack(), filled.gather(at), filled.read(5), pieces.read(1), pieces.concat(), grown.stack()

    def stateful(x, h):
        return tf.scan(lambda h, row: tf.tanh(h + row), x, h)

    def scan_gradient(x):
        rows, scale = array(tf.shape(x)[0]).unstack(x), x[0, :1]

        def step(i, h, kept):
            h = tf.tanh(h * rows.read(i) * scale + rows.read(0))
            return h, kept.write(i, h)

        kept = repeat(tf.shape(x)[0], step, tf.ones(3), array(tf.shape(x)[0]))[1]
        return tf.gradients(kept.stack() * x, x)

    def gradient(x):
        (h,) = repeat(tf.shape(x)[0], lambda i, h: [tf.cond(i > 1, lambda: tf.tanh(h * h), lambda: h * 2)], x[0])
        return tf.gradients(h, x)

    add(
        "scans",
        lambda x: tf.scan(lambda h, row: tf.tanh(tf.linalg.matvec(w, h) + row), x, tf.zeros(3), reverse=True),
        *sizes,
    )
    add("nested", nested, *sizes)
    add("conds", conds, *([x, p, q] for p in (False, True) for q in (False, True)))
    add("appended", appended, *sizes)
    add("ragged", ragged, *sizes[:2])
    add("arrays", arrays, [x, i32([3, 1])])
    add("given_state", stateful, [f32(4, 2, 3), f32(2, 3)], free=2)
    add(
        "growing",
        lambda x: repeat(
            3,
            lambda _, y: [tf.concat([y, y[-1:] * 2], 0)],
            x,
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, 3])),
        ),
        *sizes,
    )
    add(
        "cases",
        lambda x, k: tf.switch_case(k, [lambda: x + 1, lambda: x * 2, lambda: -x]),
        *([x, i32(k)] for k in (0, 1, 2, 7, -1)),
    )
    add("scan_gradient", scan_gradient, *sizes[:2])
    if form == "dataflow":  # the other forms keep a branch's values in optionals, which are not supported
        add("gradient", gradient, *sizes[:2])


def functions():
    x = f32(4, 3)

    def lists(x):
        made = each("TensorListScatter")(x, [3, 1, 0, 2], [3])[0]
        more = each("TensorListPushBack")(each("TensorListResize")(made, 5)[0], x[0])[0]
        rest, last = raw.TensorListPopBack(input_handle=more, element_shape=[3], element_dtype=tf.float32)
        fresh = raw.TensorListScatterV2(tensor=x, indices=[0, 5, 2, 3], element_shape=[3], num_elements=7)
        joined = [raw.TensorListConcat(input_handle=made, element_dtype=tf.float32, element_shape=[3]).tensor]
        joined += [
            raw.TensorListStack(input_handle=a, element_shape=[3], element_dtype=tf.float32) for a in (rest, fresh)
        ]
        return last, joined, raw.TensorListElementShape(input_handle=rest, shape_type=tf.int32)

    def calls(x):
        inner = tf.function(lambda a: tf.math.top_k(a, 2))
        checked = tf.function(lambda a: (tf.debugging.Assert(tf.size(a) > 0, [a]), a * 2)[1])
        side = tf.cond(x[0, 0] > 0, lambda: checked(x), lambda: x)
        count = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, checked(y)), (0, x))
        return inner(x), side, count, tf.switch_case(count[0] - 1, [lambda: checked(x), lambda: x])

    case("lists", lists, [x], form="functional")
    case("calls", calls, [x], form="functional")


def recurrent():
    """dynamic_rnn's loop, and Keras's layers."""
    x, matrix, bias = f32(3, 5, 2), f32(6, 16) / 2, f32(16)

    def dynamic_rnn(x, lengths, *states):
        rows, zeros = tf.transpose(x, [1, 0, 2]), tf.zeros([tf.shape(x)[0], 4])
        steps = tf.shape(rows)[0]
        inputs = tf.TensorArray(tf.float32, steps).unstack(rows)

        def step(t, outputs, c, h):
            i, j, f, o = tf.split(tf.nn.bias_add(tf.concat([inputs.read(t), h], 1) @ matrix, bias), 4, 1)
            new_c = c * tf.sigmoid(f + 1) + tf.sigmoid(i) * tf.tanh(j)
            new_h, done = tf.tanh(new_c) * tf.sigmoid(o), t >= lengths
            return (
                t + 1,
                outputs.write(t, v1.where(done, zeros, new_h)),
                v1.where(done, c, new_c),
                v1.where(done, h, new_h),
            )

        bound = tf.minimum(steps, tf.maximum(1, tf.reduce_max(lengths)))
        _, outputs, c, h = tf.while_loop(
            lambda t, *_: t < bound, step, (0, tf.TensorArray(tf.float32, steps), *(states or [zeros, zeros]))
        )
        return tf.transpose(outputs.stack(), [1, 0, 2]), c, h

    states = [f32(3, 4), f32(3, 4)]
    case("dynamic_rnn_from_states", dynamic_rnn, [x, i32([5, 0, 3]), *states], free=1)
    case("dynamic_rnn", dynamic_rnn, [x, i32([5, 2, 3])], [x, i32([0, 3, 1])], free=2)
    layers = tf.keras.layers
    tf.keras.utils.set_random_seed(0)
    lstm = tf.keras.Sequential(
        [tf.keras.Input((None, 2)), layers.LSTM(3, return_sequences=True), layers.LayerNormalization()]
    )
    gru = tf.keras.Sequential(
        [tf.keras.Input((None,), dtype="int32"), layers.Embedding(5, 2, mask_zero=True), layers.GRU(3)]
    )
    case("keras_lstm", lambda x: lstm(x), [x], form="lowered", free=2)
    case("keras_gru", lambda ids: gru(ids), [i32([[1, 4, 0], [0, 2, 3]])], form="frozen", free=2)
