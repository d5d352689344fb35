"""The cases of single operators."""

import numpy as np
from record_cases import case, each, raw, v1
from tensorflow_archives import f32, i32

import tensorflow as tf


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
