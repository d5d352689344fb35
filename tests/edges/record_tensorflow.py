"""Records TensorFlow's results on the edge values. Run it where tensorflow-cpu is installed."""

import inspect

from edge_values import feeds, tables, write_archive

import tensorflow as tf

v1 = tf.compat.v1
REFUSED_IN_FLOAT64 = {"Erf", "Erfc", "Log of Erfc"}


def raw(name, *inputs, **attrs):
    op = getattr(tf.raw_ops, name)
    return op(**dict(zip(inspect.signature(op).parameters, inputs, strict=False)), **attrs)


def each(names, *inputs, label="{}", **attrs):
    return {label.format(name): lambda name=name: raw(name, *inputs, **attrs) for name in names.split()}


def unary(x):
    names = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Inv Invert IsFinite IsInf
        IsNan LeakyRelu Log Log1p LogicalNot Neg Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh
        Softplus Softsign Sqrt Square Tan Tanh"""
    # A float that an integer type cannot hold has no defined cast.
    held = tf.where(tf.abs(x) < 128, x, tf.zeros_like(x)) if x.dtype.is_floating else x
    return each(names, x) | {
        **{f"Cast {to}": lambda to=to: tf.cast(x, to) for to in ("bool", "float16", "float32", "float64")},
        **{f"Cast {to}": lambda to=to: tf.cast(held, to) for to in ("int8", "int32", "int64")},
        "ClipByValue": lambda: raw("ClipByValue", x, tf.cast(0, x.dtype), tf.cast(3, x.dtype)),
        "Maximum of Minimum": lambda: tf.maximum(tf.minimum(x, 3), 1),
        "Log of Erfc": lambda: tf.math.log(tf.math.erfc(x)),
        "Log of Sigmoid": lambda: tf.math.log(tf.sigmoid(x)),
        "Pow 2": lambda: tf.pow(x, 2),
        "Pow 3": lambda: tf.pow(x, 3),
    }


def binary(x, y, divisor, exponent):
    names = """Add AddV2 ApproximateEqual Atan2 BitwiseAnd BitwiseOr BitwiseXor DivNoNan Equal Greater GreaterEqual Less
        LessEqual LogicalAnd LogicalOr Maximum Minimum Mul MulNoNan NotEqual ReciprocalGrad ReluGrad RsqrtGrad
        SigmoidGrad SoftplusGrad SqrtGrad SquaredDifference Sub TanhGrad Xdivy Xlog1py Xlogy"""
    return {
        **each(names, x, y),
        **each("Div FloorDiv FloorMod Mod RealDiv TruncateDiv TruncateMod", x, divisor),
        **each("Pow", x, exponent),
        **each("AddN", [x, y]),
        **each("Select SelectV2", tf.cast(y, tf.bool), x, y),
        **{name: lambda name=name: raw(name, x[None], y)[0] for name in ("BiasAdd", "BiasAddV1")},
    }


def rows(x):
    columns, first = tf.transpose(x), tf.zeros(tf.shape(x)[1:], tf.int32)
    labels = tf.zeros(tf.shape(x)[:1], tf.int32)
    reductions = "All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum"
    return {
        **each(f"{reductions} Cumprod Cumsum", x, 1),
        **each(reductions, columns, 0, label="{} of columns"),
        **each("Cumprod Cumsum", x, 1, label="{} backwards", exclusive=True, reverse=True),
        **each("L2Loss LogSoftmax Softmax", x),
        **each("BiasAddGrad", columns),
        **each("TopKV2", x, 2),
        **each("TopKV2", x, tf.shape(x)[1], label="{} of all"),
        **each("SparseSoftmaxCrossEntropyWithLogits", x, labels),
        "SoftmaxCrossEntropyWithLogits": lambda: raw(
            "SoftmaxCrossEntropyWithLogits", x, tf.one_hot(labels, tf.shape(x)[1], dtype=x.dtype)
        ),
        "SegmentSum": lambda: raw("SegmentSum", columns, first)[0],
        "UnsortedSegmentSum": lambda: raw("UnsortedSegmentSum", columns, first, 1)[0],
    }


def record(group, dtype):
    sample = feeds(group, dtype)[0]
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True

    def build(wanted):
        with tf.Graph().as_default() as graph:
            inputs = [v1.placeholder(dtype, [None] * x.ndim, name) for name, x in sample.items()]
            functions = globals()[group](*inputs)
            outputs = {}
            for label in wanted:
                for k, y in enumerate(tf.nest.flatten(functions[label]())):
                    outputs[label + " second" * k] = tf.identity(y, f"y{len(outputs)}")
        session = v1.Session(graph=graph, config=config)

        def run(feed):
            return session.run(list(outputs.values()), {f"{name}:0": x for name, x in feed.items()})

        return graph, list(functions), list(outputs), run

    def has_kernel(label):
        try:
            build([label])[-1](sample)
        except (TypeError, ValueError, tf.errors.InvalidArgumentError, tf.errors.NotFoundError):
            return False
        return dtype != "float64" or label not in REFUSED_IN_FLOAT64

    graph, _, labels, run = build(list(filter(has_kernel, build([])[1])))
    needed = v1.graph_util.extract_sub_graph(graph.as_graph_def(), [f"y{k}" for k in range(len(labels))])
    needed.ClearField("debug_info")
    return {"model.pb": needed.SerializeToString(deterministic=True), **tables(run, labels, group, dtype)}


if __name__ == "__main__":
    write_archive("tensorflow", record)
