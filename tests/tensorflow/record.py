"""Records small graphs and what TensorFlow computes for them. Run it where tensorflow-cpu is installed:

    python tests/tensorflow/record.py

A case is a function of arrays. They are fed through placeholders whose first size is unknown, and the variants of a
case share one graph.
"""

import inspect
import tempfile
from pathlib import Path

import numpy as np
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow_archives import data_files, f32, i32, write_archive

import tensorflow as tf

v1, raw = tf.compat.v1, tf.raw_ops
CASES = {}


def case(name, function, *feeds, form="dataflow", free=1):
    """Each feed is a list of arrays. `free` leading sizes of each are unknown to the graph."""
    CASES[name] = function, [list(map(np.asarray, feed)) for feed in feeds], form, free


def each(names, **attrs):
    """A function that applies each of the named operators to its arguments."""

    def apply(name, inputs):
        op = getattr(raw, name)
        return op(**dict(zip(inspect.signature(op).parameters, inputs, strict=False)), **attrs)

    return lambda *inputs: [apply(name, inputs) for name in names.split()]


def arithmetic():
    x = np.float32([[-2.5, -0.5, -1e-6, 0], [1e-6, 0.5, 1.5, 7]])
    y = np.float32([[2, -0.75, 3, 0.5], [-1, 0.5, -4, 2]])
    a, b = i32([-7, 7, -7, 7, 0, 6]), i32([2, 2, -2, -2, 3, 3])
    everywhere = "Abs Asinh Ceil Cos Cosh Elu Exp Expm1 Floor Neg Relu Relu6 Round Selu Sigmoid Sign Sin Sinh "
    everywhere += "Softplus Softsign Square Tan Tanh LeakyRelu"
    binary = "Add AddV2 Sub Mul Div RealDiv Maximum Minimum SquaredDifference FloorDiv FloorMod Equal NotEqual "
    binary += "Greater GreaterEqual Less LessEqual"
    for dtype in (np.float32, np.float64, np.float16):
        name = np.dtype(dtype).name
        case(f"unary_{name}", each(everywhere), [x.astype(dtype)])
        case(f"positive_{name}", each("Log Log1p Sqrt Rsqrt Reciprocal Inv"), [(abs(y) + 1).astype(dtype)])
        case(f"binary_{name}", each(binary), [x.astype(dtype), y.astype(dtype)])
    for dtype in (np.int32, np.int64, np.int16, np.int8):
        ops = binary.replace("RealDiv", "TruncateDiv").replace("SquaredDifference", "BitwiseAnd BitwiseOr BitwiseXor")
        case(f"binary_{np.dtype(dtype).name}", each(ops), [a.astype(dtype), b.astype(dtype)])
        case(f"unary_{np.dtype(dtype).name}", each("Abs Neg Relu Relu6 Sign Square Invert"), [a.astype(dtype)])
    case("bytes", each("AddV2 Maximum Less FloorDiv"), [np.uint8([250, 3]), np.uint8([10, 2])])
    case("inverse_trigonometry", each("Acos Asin Atan Atanh Erf Erfc"), [x / 8])
    case("rounding", each("Rint"), [x])
    case("hyperbolic_float64", lambda x: [tf.atanh(x / 8), tf.acosh(x * x + 1)], [x.astype(np.float64)])
    case("remainders", each("Mod TruncateMod"), [a, b])
    case("float_remainders", each("Mod TruncateMod TruncateDiv ApproximateEqual"), [x, y])
    case(
        "atan2", each("Atan2"), [np.float32([1, 1, -1, -1, 0, 0, 1, -1, 0]), np.float32([2, -2, 2, -2, 1, -1, 0, 0, 0])]
    )
    case("powers", lambda x, n: [tf.pow(x, x), tf.pow(n, 3)], [abs(y), a])
    special = np.float32([0, 1, np.inf, -np.inf, np.nan, 0])
    case("special_values", each("IsNan IsInf IsFinite Log1p Expm1"), [special])
    case("guarded", each("DivNoNan MulNoNan Xdivy Xlogy Xlog1py"), [np.float32([0, 1, 2, 0]), np.float32([0, 3, 0, 2])])
    case("gradients", each("TanhGrad SigmoidGrad ReluGrad SoftplusGrad SqrtGrad RsqrtGrad ReciprocalGrad"), [y, x])
    case("logic", lambda p, q: [p & q, p | q, ~p, tf.equal(p, q), tf.where(p, q, ~q)], [x > 0, y > 0])
    case("casts", lambda x: [tf.cast(x, t) for t in (tf.int32, tf.bool, tf.float64, tf.int64, tf.half)], [x])
    case("bfloat16", lambda x: tf.cast(tf.cast(x, tf.bfloat16) * tf.constant(1.5, tf.bfloat16), tf.float32), [y])
    case(
        "sums",
        lambda x, y: [tf.add_n([x, y, x]), tf.clip_by_value(x, -1, 1), each("ClipByValue")(x, -1.0, 1.0)],
        [x, y],
    )
    case(
        "biases",
        lambda x, b: [tf.nn.bias_add(x, b), tf.nn.bias_add(x, b, "NCW"), each("BiasAddV1")(x, b)],
        [f32(2, 3, 3), f32(3)],
    )
    rows = np.float32([[1, np.nan], [3, 4]])
    case(
        "selects",
        lambda c, x, y: [v1.where(c, x, y), tf.where(c, x, y), v1.where(c[0], x, y)],
        [[False, True], rows, f32(2, 2)],
    )
    case(
        "forwarded",
        each("Identity StopGradient Snapshot PreventGradient DeepCopy GuaranteeConst DebugGradientIdentity"),
        [x],
    )
    case(
        "checked",
        lambda x: [tf.debugging.check_numerics(x, ""), tf.ensure_shape(x, [2, 4]), tf.identity_n([x, -x])],
        [x],
    )
    case("defaults", lambda x: x * v1.placeholder_with_default(2.0, ()), [x])
    case("constants", lambda x: [x + tf.constant(c, tf.float32, (2, 4)) for c in (0, 3, [1, 2, 2, 2, 2, 2, 2, 2])], [x])
    case(
        "no_dropout", lambda x, rate: [tf.nn.dropout(x, rate), v1.nn.dropout(x, keep_prob=1 - rate)], [x, np.float32(0)]
    )

    def noise(shape, logits):
        drawn = [tf.random.uniform(shape), tf.random.normal(shape), tf.random.uniform(shape, 3, 7, tf.int32)]
        return [*drawn, tf.random.categorical(logits, 2000), tf.nn.dropout(tf.ones(shape), 0.25)]

    case("noise", noise, [i32([40, 50]), np.float32([[0, 1, -1]])], free=0)


def reductions():
    x, n = f32(3, 4, 2), i32(f32(3, 4) * 4)

    def reduced(names):
        return lambda x: [
            each(names, keep_dims=keep)(x, axes) for axes, keep in ((-1, False), ([0, 1], True), (i32([]), False))
        ]

    case("reductions", reduced("Sum Mean Max Min Prod EuclideanNorm"), [x])
    case("empty_reductions", lambda x: each("Sum Max Min Prod")(x, 0), [f32(0, 3)])
    case("integer_reductions", reduced("Sum Mean Max Min Prod"), [n])
    case("boolean_reductions", reduced("All Any"), [n > -3], [np.zeros((0, 4), bool)])
    case(
        "positions",
        lambda x: [each("ArgMax ArgMin")(x, 1), each("ArgMax ArgMin", output_type=tf.int32)(x, -1)],
        [n // 3],
    )
    case("softmax", each("Softmax LogSoftmax L2Loss BiasAddGrad"), [x[0]])
    flags = [{"exclusive": e, "reverse": r} for e in (False, True) for r in (False, True)]
    case(
        "running",
        lambda x: [each("Cumsum Cumprod", **f)(x, axis) for f in flags for axis in (0, -1)],
        [x[0]],
        [f32(0, 2)],
    )
    case("top_k", lambda x, k: [tf.math.top_k(x, 2), tf.math.top_k(x, k), tf.sort(x)], [n // 3, i32(3)])
    case(
        "cross_entropy", each("SoftmaxCrossEntropyWithLogits"), [f32(2, 3), np.float32([[0, 1, 0], [0.5, 0.25, 0.25]])]
    )
    case("sparse_cross_entropy", each("SparseSoftmaxCrossEntropyWithLogits"), [f32(2, 3), i32([2, 0])])
    case(
        "segments",
        lambda x, s: [each("UnsortedSegmentSum")(x, s - 1, 3), each("SegmentSum")(x, s)],
        [x, i32([0, 2, 2])],
    )
    case(
        "matmul",
        lambda a, b: [tf.matmul(a, b), tf.matmul(b, a, True, True), tf.matmul(a, a, False, True)],
        [f32(2, 3), f32(3, 4)],
    )
    case(
        "batch_matmul",
        lambda a: [
            each("BatchMatMul BatchMatMulV2", adj_x=True)(a, a),
            raw.BatchMatMulV3(x=a, y=a[0], Tout=tf.float32, adj_y=True),
        ],
        [x],
    )
    equations = ("abc,dbc->ad", "...c,...c->...", "abc,abd->acd")
    case("einsum", lambda a: [*(tf.einsum(e, a, a) for e in equations), tf.einsum("abc->ca", a)], [x])
    case("broadcast_gradient", lambda x, b: tf.gradients(tf.reduce_sum(tf.tanh(x * b)), [x, b]), [f32(3, 4), f32(1, 4)])


def layout():
    x, n = f32(3, 4, 2), i32([2, 0, 4])
    case("measures", lambda x: [each("Shape Size Rank")(x), tf.shape_n([x, x[0]]), tf.shape(x, tf.int64)], [x])
    case(
        "reshapes",
        lambda x: [
            tf.reshape(x, [-1, 2]),
            tf.reshape(x, [tf.shape(x)[0], 8]),
            tf.reshape(x, [tf.reduce_prod(tf.shape(x)[:2]), 2]),
        ],
        [x],
        [f32(0, 4, 2)],
    )
    case(
        "axes",
        lambda x: [
            tf.expand_dims(x, -1),
            tf.squeeze(x[:, :1], 1),
            tf.squeeze(x[0, :1]),
            tf.transpose(x),
            tf.transpose(x, [1, 0, 2]),
        ],
        [x],
    )
    case(
        "joins",
        lambda x: [
            tf.concat([x, -x], -1),
            raw.Concat(concat_dim=0, values=[x, x]),
            tf.stack([x, -x], 2),
            tf.unstack(x, axis=-1),
        ],
        [x],
    )
    case(
        "splits",
        lambda x, n: [tf.split(x, 2, 1), tf.split(x, 3), tf.split(x, [1, -1], 1), tf.split(x, [n, -1])],
        [x, i32(1)],
    )
    case(
        "slices",
        lambda x, at, size: [tf.slice(x, [1, 0, 1], [-1, 2, 1]), tf.slice(x, [at, 0, 0], [size, -1, 2])],
        [x, i32(1), i32(1)],
        [x, i32(1), i32(-1)],
    )

    def strided(x, i, j):
        fixed = [
            x[1],
            x[-1, ::-1],
            x[..., 0],
            x[None, :, None, 1],
            x[1:, ..., None],
            x[::2, -3:-1],
            x[5:1:-2],
            x[:, 9:],
        ]
        return [
            *fixed,
            x[-9::-1],
            x[:, 3:0:-1, -1],
            x[i],
            x[i:j],
            x[:, j:i:-1],
            x[:, ::j],
            x[i::-1],
            x[None, ..., i, None],
        ]

    case("strided_slices", strided, [x, i32(0), i32(2)], [x, i32(-1), i32(-2)])
    case(
        "fills",
        lambda x, k: [
            tf.fill([k, 2], 1.5),
            each("ZerosLike OnesLike")(x),
            tf.tile(x, [k, 1, 2]),
            tf.broadcast_to(x[0], [k, 4, 2]),
        ],
        [x, i32(2)],
    )
    case(
        "ranges",
        lambda k: [
            tf.range(k),
            tf.range(k, -2, -2),
            tf.range(0.0, tf.cast(k, tf.float32), 0.75),
            each("LinSpace")(1.0, 2.0, k + 1),
        ],
        [i32(3)],
        [i32(0)],
    )
    case("broadcast_args", each("BroadcastArgs"), [i32([3, 1, 2]), i32([4, 1])], free=0)
    case(
        "reversals",
        lambda x, n: [
            tf.reverse(x, [0, -1]),
            tf.reverse_sequence(x, n, 1, 0),
            tf.reverse_sequence(x, n // 2, 2, 0),
            tf.reverse_sequence(tf.transpose(x), n, 1, 2),
        ],
        [x, n],
    )
    case("rolls", lambda x, k: [tf.roll(x, [1, -5], [0, 1]), tf.roll(x, k, 0)], [x, i32(-4)], [x, i32(3)])
    margins = [[1, 2], [0, 1], [1, 0]]
    case(
        "pads",
        lambda x, k: (
            [tf.pad(x, margins, mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")]
            + [tf.pad(x, [[k, 0], [0, 0], [0, k]], constant_values=2.5)]
        ),
        [x, i32(1)],
    )
    case(
        "gathers",
        lambda x, at: [
            tf.gather(x, at),
            tf.gather(x, at, axis=-1),
            each("Gather GatherNd")(x, at),
            tf.gather(x, at, batch_dims=1),
            tf.gather(x, at, axis=2, batch_dims=1),
        ],
        [x, i32([[1, 0], [0, 0], [1, 1]])],
    )
    scatters = each("TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin")
    case(
        "scatters",
        lambda x, at, new: [scatters(x, at, new), tf.scatter_nd(at * 0, new, tf.shape(x))],
        [x, i32([[2, 1], [0, 3]]), f32(2, 2)],
    )
    case(
        "one_hot",
        lambda n, k: [tf.one_hot(n, 3), tf.one_hot(n, k, 5, -1, axis=0), tf.one_hot(n, 2, True, False)],
        [i32([[0, -1], [2, 3]]), i32(4)],
    )
    case("masks", lambda x, n: [tf.where(x > 0), tf.boolean_mask(x, n > 0), tf.sequence_mask(n)], [x, n])
    case("partitions", lambda ids: tf.nn.embedding_lookup([x[0], x[1]], ids), [i32([[0, 7], [3, 3]])])
    case("stitches", lambda x: tf.dynamic_stitch([i32([0, 2, 1]), i32(1)], [x, -x[0]]), [x])
    case("concat_gradient", lambda x: tf.gradients(tf.concat([x, x * x], 0) ** 2, x), [x])
    case("orders", lambda n, p: [tf.unique(n), tf.math.invert_permutation(p)], [i32([4, 1, 4, 0, 1]), i32([2, 0, 1])])
    case(
        "diagonals",
        lambda x: [
            each("MatrixDiag MatrixDiagPart")(x),
            tf.linalg.diag(x),
            tf.linalg.diag_part(x),
            each("MatrixDiagV2")(x, 0, -1, -1, 2.0),
            each("MatrixDiagPartV2")(x, 0, 0.0),
            tf.linalg.band_part(x, 1, 0),
            tf.linalg.band_part(x, -1, 0),
        ],
        [x],
    )


def images():
    x, w, volume = f32(1, 5, 6, 2), f32(3, 2, 2, 3), f32(1, 3, 4, 4, 2)
    paddings = ("SAME", "VALID")

    def convolutions(x):
        plain = [tf.nn.conv2d(x, w, stride, padding) for stride in (1, [2, 3]) for padding in paddings]
        explicit = tf.nn.conv2d(x, w, 1, [[0, 0], [1, 2], [0, 1], [0, 0]])
        return [
            *plain,
            explicit,
            tf.nn.conv2d(x, w, 1, "SAME", dilations=2),
            tf.nn.conv2d(x, w[:, :, :1, :2], 1, "SAME"),
        ]

    def pools(x):
        windows = [{"ksize": [1, 2, 3, 1], "strides": [1, s, 2, 1], "padding": p} for s in (1, 3) for p in paddings]
        return [each("MaxPool AvgPool", **w)(x) for w in windows] + [raw.MaxPoolV2(input=x, **windows[0])]

    def transposed(x):
        shapes = {"SAME": [1, 9, 12, 2], "VALID": [1, 12, 12, 2]}
        return [tf.nn.conv2d_transpose(x, w[..., :2], shapes[padding], 2, padding) for padding in paddings]

    for name, free in (("fixed", 1), ("free", 3)):
        case(f"convolutions_{name}", convolutions, [x], free=free)
        case(f"pools_{name}", pools, [x], free=free)
    case("transposed", transposed, [x])
    case("depthwise", lambda x: [tf.nn.depthwise_conv2d(x, w, [1, 2, 2, 1], padding) for padding in paddings], [x])
    case(
        "dilated_conv1d",
        lambda x: tf.nn.convolution(x, w[:, 0], padding="SAME", dilations=2),
        [x[0]],
        [x[0, :, :5]],
        free=2,
    )
    case(
        "space_to_batch",
        lambda x: tf.batch_to_space(tf.space_to_batch(x, [2, 3], [[1, 0], [0, 0]]), [3, 2], [[0, 1], [1, 0]]),
        [x],
    )
    cube = f32(2, 2, 2, 2, 2)
    window = {"ksize": [1, 2, 2, 2, 1], "strides": [1, 1, 2, 2, 1], "padding": "SAME"}
    case(
        "volumes",
        lambda v: [
            tf.nn.conv3d(v, cube, [1, 1, 2, 1, 1], "SAME"),
            each("MaxPool3D AvgPool3D", **window)(v),
            tf.nn.conv3d_transpose(v, cube, [1, 3, 4, 4, 2], 1, "SAME"),
        ],
        [volume],
    )
    statistics = [f32(2), f32(2), f32(2), abs(f32(2))]
    norms = "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3"
    case(
        "batch_norms",
        lambda x: [y[0] for on in (False, True) for y in each(norms, is_training=on)(x, *statistics)],
        [x],
    )
    case(
        "batch_norm_channels_first",
        lambda x: each("FusedBatchNormV3", data_format="NCHW", epsilon=0.01)(x, *statistics)[0][0],
        [f32(2, 2, 3, 1)],
    )
    case("local_response", lambda x: tf.nn.lrn(x, 1, 2.0, 0.5, 0.75), [f32(1, 2, 2, 5)])
    case("depth", lambda x: [tf.nn.space_to_depth(x, 2), tf.nn.depth_to_space(x, 2)], [f32(1, 2, 4, 8)])
    grids = ({}, {"align_corners": True}, {"half_pixel_centers": True})
    resizes = "ResizeBilinear ResizeNearestNeighbor"
    case(
        "resizes",
        lambda x: [each(resizes, **grid)(x, size) for grid in grids for size in ([7, 4], [10, 3])],
        [x[..., :1]],
    )


def cells():
    x, c, h, weights = f32(4, 2, 3), f32(2, 2), f32(2, 2), [f32(5, 8), f32(2), f32(2), f32(2), f32(8)]
    options = ({}, {"use_peephole": True, "cell_clip": 0.5})
    case("lstm_cell", lambda x, c, h: [each("LSTMBlockCell", **o)(x, c, h, *weights) for o in options], [x[0], c, h])

    def blocks(n, x, c, h):
        made = [y for o in options for y in each("BlockLSTM BlockLSTMV2", **o)(n, x, c, h, *weights)]
        return [[part[:n] for part in y] + [y.h, y.cs] for y in made]  # TensorFlow clears only these two

    case("block_lstm", blocks, [np.int64(4), x, c, h], [np.int64(2), x, c, h])
    case("gru_cell", lambda x, h: each("GRUBlockCell")(x, h, f32(5, 4), f32(5, 2), f32(4), f32(2)), [x[0], h])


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


def trace(function, specs, form):
    """The graph, with inputs x0, x1, ... and outputs y0, y1, ..."""

    def named(*inputs):
        results = tf.nest.flatten(function(*inputs))
        return [tf.identity(y, f"y{k}") for k, y in enumerate(results)]

    (v1.disable_control_flow_v2 if form == "dataflow" else v1.enable_control_flow_v2)()
    if form in ("lowered", "frozen"):
        traced = tf.function(named, autograph=False).get_concrete_function(*specs)
        frozen = convert_variables_to_constants_v2(traced, lower_control_flow=form == "lowered")
        return frozen.graph.as_graph_def(), [y.name for y in frozen.outputs]
    with tf.Graph().as_default() as graph:
        outputs = named(*(v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in specs))
    return graph.as_graph_def(), [y.name for y in outputs]


def record_graph(function, feeds, form, free):
    shapes = [[None if axis < free and x.ndim > 1 else n for axis, n in enumerate(x.shape)] for x in feeds[0]]
    shapes = [[None] if free and len(shape) == 1 else shape for shape in shapes]
    specs = [tf.TensorSpec(shape, x.dtype, f"x{k}") for k, (shape, x) in enumerate(zip(shapes, feeds[0], strict=True))]
    graph_def, outputs = trace(function, specs, form)
    graph_def.ClearField("debug_info")
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default() as graph, v1.Session(graph=graph, config=config) as session:
        tf.import_graph_def(graph_def, name="")
        fed = [{f"x{k}:0": x for k, x in enumerate(feed)} for feed in feeds]
        runs = [(feed, dict(zip(outputs, session.run(outputs, feed), strict=True))) for feed in fed]
    return {"model.pb": graph_def.SerializeToString(deterministic=True), **data_files(runs)}


class Tagger(tf.Module):
    def __init__(self):
        self.table, self.matrix = tf.Variable(f32(40, 3)), tf.Variable(f32(3, 3))
        self.scale = tf.Variable(np.float32(0.5))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32, "ids"), tf.TensorSpec([3], tf.float32, "start")])
    def tag(self, ids, start):
        rows = tf.scan(
            lambda h, row: tf.tanh(tf.linalg.matvec(self.matrix, h) + row), tf.gather(self.table, ids), start
        )
        return {"rows": rows * self.scale, "best": tf.argmax(rows, 1)}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32, "ids")])
    def embed(self, ids):
        return {"vectors": tf.gather(self.table, ids)}


def save_module(folder, **options):
    v1.enable_control_flow_v2()
    module, feed = Tagger(), {"ids": i32([39, 0, 17]), "start": f32(3)}
    signatures = {"serving_default": module.tag, "embed": module.embed}
    tf.saved_model.save(module, folder, signatures, tf.saved_model.SaveOptions(**options))
    return feed, {name: y.numpy() for name, y in sorted(module.tag(**feed).items())}


def save_session(folder):
    """As TensorFlow 1 did, with reference variables, one of them partitioned."""
    with tf.Graph().as_default(), v1.Session() as session:
        ids = v1.placeholder(tf.int32, [None])
        partitioner = v1.fixed_size_partitioner(2)
        table = v1.get_variable("table", [200, 2], partitioner=partitioner, use_resource=False)
        y = tf.gather(tf.convert_to_tensor(table), ids) + v1.Variable(f32(2), use_resource=False)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, folder, {"ids": ids}, {"y": y})
        feed = i32([199, 0, 100])
        return {"ids": feed}, {"y": session.run(y, {ids: feed})}


def record_saved(save):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "saved_model"
        run = save(str(folder))
        files = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != "fingerprint.pb"]
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files} | data_files([run])


def main():
    for group in (arithmetic, reductions, layout, images, cells, functions, recurrent):
        group()
    for form in ("dataflow", "functional", "lowered"):
        control_flow(form)
    small_shards = tf.train.experimental.MaxShardSizePolicy(max_shard_size=200)
    saves = {
        "saved_module": save_module,
        "saved_in_shards": lambda folder: save_module(folder, experimental_sharding_callback=small_shards),
        "saved_session": save_session,
    }
    recorded = {name: record_saved(save) for name, save in saves.items()}
    recorded |= {name: record_graph(*details) for name, details in CASES.items()}
    write_archive("tensorflow-2", recorded)


if __name__ == "__main__":
    main()
