"""Each derivative in the operator table, in float32, against central differences of ONNX's reference in float64."""

import numpy as np
import pytest
from gradient_support import assert_derivatives, seeds_for
from onnx.reference import ReferenceEvaluator

from onnxloop.gradient import differentiate
from onnxloop.ops.derivatives import DERIVATIVES, PIECEWISE_CONSTANT
from onnxloop.ops.elementwise import Elementwise
from onnxloop.ops.table import OPERATORS
from support import assert_close, normal, parse, session

UNARY = (
    "Abs Acos Asin Asinh Atan Atanh Celu Cos Cosh Elu Exp Floor HardSigmoid HardSwish Identity LeakyRelu Log Mish Neg "
    "Reciprocal Relu Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh Softmax LogSoftmax"
)
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
POSITIVE = ("Log", "Sqrt", "Pow", "ReduceLogSum")
INTEGERS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "back": [-1],
    "least": [-99],
    "nine": [9],
    "ends": [0, 2],
    "twice": [2, 0, -1, 2],
    "square": [[1, 0], [1, 1]],
    "pairs": [[2, 0], [0, 1]],
    "tiles": [2, 3],
    "margins": [1, 0, 2, 1],
    "crops": [-1, 1, 1, -2],
    "axis": 1,
    "last": -1,
}
# The nodes, then the shapes of a, b and c.
CASES = [
    *((f"y = {op}(a)", "3,4") for op in UNARY.split()),
    *((f"y = {op}(a, b)", "3,1,4", "2,1") for op in ["Add", "Sub", "Mul", "Div", "Max", "Min", "Pow"]),
    *((f"y = {op}(a, b, c)", "3,4", "4", "3,4") for op in ["Max", "Min", "Sum", "Mean"]),
    *((f"y = Reduce{op}<keepdims=0>(a, ends)", "3,2,4") for op in REDUCTIONS.split()),
    *((f"y = Reduce{op}(a)", "N,2") for op in REDUCTIONS.split()),
    ("t = Abs(a) u = Exp(t) y = Acosh(u)", "5"),
    ("y = Celu<alpha=0.4>(a)", "9"),
    ("y = HardSigmoid<alpha=2.0, beta=0.4>(a)", "9"),
    ("t = Add(a, a) u = Sum(t, t, t) y = HardSwish(u)", "19"),
    ("y = ThresholdedRelu<alpha=0.2>(a)", "9"),
    ('y = Gelu<approximate="tanh">(a)', "9"),
    ("y = PRelu(a, b)", "3,4", "4"),
    ("y = Mod<fmod=1>(a, b)", "3,4", "4"),
    ("y = Pow(a, two)", "3"),
    ("y = Clip(a, b, c)", "9", "", ""),
    ("y = Clip(a, c, b)", "9", "", ""),
    ("y = Clip(a, , b)", "9", ""),
    ("m = Less(a, b) y = Where(m, a, b)", "3,4", "4"),
    ("y = Add(a, b)", "N,4", "One,4"),
    ("y = Mul(a, b)", "N,4", "AlsoN,4"),
    ("t = Relu(a) y = ReduceProd(t, one)", "9,2"),
    *(("y = MatMul(a, b)", *shapes) for shapes in [("N,4", "4,2"), ("2,N,4", "4,2"), ("4", "4"), ("3,4", "4")]),
    *(("y = MatMul(a, b)", *shapes) for shapes in [("4", "2,4,3"), ("2,1,3,4", "5,4,1"), ("3,4", "2,4,3")]),
    *(
        (f"y = Gemm<transA={i}, transB={j}, alpha=0.5, beta=2.0>(a, b, c)", "3,3", "3,3", "3")
        for i in "01"
        for j in "01"
    ),
    ('y = Einsum<equation="...ij,...jk->...ik">(a, b)', "2,3,4", "2,4,5"),
    ('y = Einsum<equation="ij,k,kl->i">(a, b, c)', "2,3", "4", "4,2"),
    ("y = Conv<pads=[2,1], dilations=[2]>(a, b, c)", "N,3,9", "4,3,3", "4"),
    ("y = Conv<pads=[3,3], group=3>(a, b)", "2,3,N", "3,1,4"),
    ("y = Conv<strides=[2], group=3>(a, b)", "2,3,8", "3,1,3"),
    ("y = Conv<strides=[2,3], pads=[1,0,0,2], group=2>(a, b)", "2,4,7,8", "6,2,3,2"),
    ("y = ConvTranspose<strides=[2], pads=[1,0], output_padding=[1]>(a, b, c)", "N,2,4", "2,3,3", "3"),
    ("v = Exp(b) y = BatchNormalization(a, b, c, c, v)", "N,2,3", "2", "2"),
    ("y = InstanceNormalization(a, b, c)", "N,2,5", "2", "2"),
    ("y = GlobalAveragePool(a)", "2,2,N,4"),
    ("y = GlobalMaxPool(a)", "2,2,N,4"),
    ("y = MaxPool<kernel_shape=[2,3], strides=[1,2]>(a)", "N,2,4,6"),
    ("y = AveragePool<kernel_shape=[3], strides=[2], pads=[1,1]>(a)", "N,2,6"),
    ("y = AveragePool<kernel_shape=[2,2], pads=[1,0,0,1], count_include_pad=1>(a)", "1,2,N,4"),
    ("k = Constant<value_floats=[1.0, 2.5]>() y = Resize(a, , k)", "N,2"),
    ("y, kept = Dropout(a)", "4"),
    ("y = CastLike(a, b)", "4", "2"),
    ("y = ReverseSequence(a, tiles)", "4,2,2"),
    ("y = CumSum<exclusive=1>(a, axis)", "2,5"),
    ("y = CumSum<reverse=1>(a, axis)", "2,5"),
    ("y, i = TopK(a, two)", "3,5"),
    ("y = Trilu<upper=0>(a, last)", "4,4"),
    ("y = Transpose<perm=[1,2,0]>(a)", "2,3,4"),
    ("y = Flatten<axis=2>(a)", "N,3,4"),
    ("y = Expand(a, tiles)", "1,1,3"),
    ("y = Tile(a, tiles)", "N,2"),
    ("y = Concat<axis=0>(a, b, a)", "N,2", "4,2"),
    ("s, t, u = Split<axis=1, num_outputs=3>(a) y = Mul(s, u)", "2,6"),
    ("s = Slice(a, one, nine) t = Slice(a, zero, back) y = Mul(s, t)", "N,2"),
    ("y = Slice(a, back, least, zero, back)", "N,2"),
    ("y = Slice(a, one, nine, one, two)", "2,6"),
    ("y = Slice(a, ends, tiles)", "3,4"),
    ("y = Pad(a, margins, b)", "3,4", ""),
    ('y = Pad<mode="reflect">(a, margins)', "3,4"),
    ("y = Gather<axis=1>(a, twice)", "2,3,2"),
    ("y = Gather(a, square)", "N,2"),
    ("y = Gather(a, last)", "N,2"),
    ("y = GatherElements<axis=1>(a, square)", "2,3"),
    ("y = GatherND(a, square)", "2,3,2"),
    ("y = ScatterND(a, pairs, b)", "3,2,4", "2,4"),
    ('y = ScatterND<reduction="add">(a, pairs, b)', "3,2,4", "2,4"),
    ("y = ScatterElements<axis=1>(a, pairs, b)", "2,3", "2,2"),
]
SIZES = {"N": 3, "AlsoN": 3, "One": 1}


def gradients_of(nodes, point, shapes, opset=20):
    inputs = ", ".join(f"float[{shape}] {name}".replace("[]", "") for name, shape in zip(point, shapes, strict=True))
    model = parse(f"g ({inputs}) => (float[] y) {{ {nodes} }}", opset, **INTEGERS)
    seeds = seeds_for(model, session(model).run(None, point))
    _, *gradients = session(differentiate(model, list(point))).run(None, point | seeds)
    return model, seeds, dict(zip(point, gradients, strict=True))


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(case))
def test_matches_central_differences(case):
    nodes, *shapes = case
    random, low = (
        np.random.default_rng(0),
        0.1 if any(f" {op}(" in nodes or f" {op}<" in nodes for op in POSITIVE) else -0.9,
    )
    sizes = [[SIZES.get(size) or int(size) for size in shape.split(",") if size] for shape in shapes]
    point = {name: random.uniform(low, 0.9, size).astype(np.float32) for name, size in zip("abc", sizes, strict=False)}
    model, seeds, gradients = gradients_of(nodes, point, shapes)
    reference = ReferenceEvaluator(model)

    def forward(feed):
        return reference.run(None, {name: value.astype(np.float64) for name, value in feed.items()})

    assert_derivatives(forward, point, seeds, gradients, tolerance=1e-5)


@pytest.mark.parametrize(
    ("nodes", "derivatives"),
    [
        ("y = Erf(a)", [0.4151075, 1.1283792, 0.8787826]),
        ("y = Gelu(a)", [-0.0833155, 0.5, 0.8674951]),
        ("y = Relu(a)", [0, 0, 1]),
        ("y = Abs(a)", [-1, 0, 1]),
        ("z = Constant<value_float=0.0>() y = Max(a, z)", [0, 0.5, 1]),
        ("z = Constant<value_float=0.0>() y = Clip(a, z)", [0, 1, 1]),
        ("z = Constant<value_float=0.0>() y = Pow(a, z)", [0, 0, 0]),
    ],
)
def test_known_derivatives_and_kinks(nodes, derivatives):
    _, seeds, gradients = gradients_of(nodes, {"a": np.array([-1, 0, 0.5], np.float32)}, ["3"])
    np.testing.assert_allclose(gradients["a"] / seeds["y.grad"], derivatives, atol=1e-6)


@pytest.mark.parametrize(
    ("operator", "centring"),
    [("LayerNormalization", "m = ReduceMean(a, axes) d = Sub(a, m)"), ("RMSNormalization", "d = Identity(a)")],
)
def test_a_normalization_matches_its_definition(operator, centring):
    """ONNX's reference normalizes in float32, which is too coarse for differences."""
    point, shapes = {"a": normal(4, 2, 3), "b": normal(2, 3)}, ["N,2,3", "2,3"]
    spelled_out = f"""axes = Concat<axis=0>(one, two) {centring} s = Mul(d, d) v = ReduceMean(s, axes)
        e = Constant<value_float=0.1>() w = Add(v, e) r = Sqrt(w) n = Div(d, r) y = Mul(n, b)"""
    got, expected = (
        list(gradients_of(nodes, point, shapes, 23)[2].values())
        for nodes in (f"y = {operator}<axis=1, epsilon=0.1>(a, b)", spelled_out)
    )
    assert_close(got, expected)


def test_half_precision_adds_up_repeated_rows():
    model = parse("g (float16[3] a) => (float16[4] y) { y = Gather(a, twice) }", **INTEGERS)
    feed = {"a": np.zeros(3, np.float16), "y.grad": np.array([1, 2, 3, 4], np.float16)}
    assert_close(session(differentiate(model, ["a"])).run(["a.grad"], feed), [np.array([2, 0, 8], np.float16)])


def test_every_elementwise_operator_on_floats_has_a_derivative():
    integral = {"And", "Or", "Xor", "Not", "Equal", "IsInf", "IsNaN"}
    for name, operator in OPERATORS.items():
        if isinstance(operator, Elementwise) and not name.startswith(("Bitwise", "Less", "Greater")):
            assert name in {*DERIVATIVES, *PIECEWISE_CONSTANT, *integral}
