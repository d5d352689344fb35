"""Converted operators against what TensorFlow and Paddle gave on edge values."""

import numpy as np
import pytest
from edge_departures import compared, leeway, pinned
from edge_support import agrees, cases, converted, results, tables

from onnxloop_converters.paddle.locate import find_program
from onnxloop_converters.paddle.model import read_program
from onnxloop_converters.paddle.scope import TABLE as PADDLE
from onnxloop_converters.tensorflow.operators import TABLE as TENSORFLOW
from onnxloop_converters.tensorflow.schema import messages


def wrong_rows(label, feed, got, recorded):
    """Where a framework gives one result for many rows and another for one, either will do."""
    assert [(y.dtype, y.shape) for y in got] == [(y.dtype, y.shape) for y in recorded], label
    if recorded[0].shape != recorded[1].shape:  # it reduces the rows too
        got, recorded = got[1:], recorded[1:]
    if label.startswith(("atan2", "mean")) and feed["x"].dtype.kind == "i":  # Paddle computes them in float32
        got, recorded = ([y.astype(np.float32) for y in ys] for ys in (got, recorded))
    allowed, options = [pinned(label, feed, y).astype(y.dtype) for y in recorded], leeway(label, recorded[0].dtype)
    right = np.all([np.any([agrees(y, wanted, **options) for wanted in allowed], 0) for y in got], 0)
    wrong = ~right.reshape(len(feed["x"]), -1).all(1) & compared(label, feed)
    return [(label, [x[k] for x in feed.values()], got[0][k], allowed[0][k]) for k in np.flatnonzero(wrong)[:2]]


@pytest.mark.parametrize("case", cases())
def test_converted_operators_agree_with_their_framework(case):
    wrong = []
    for feed, recorded in tables(case):
        for label, got in zip(recorded, results(converted(case), feed), strict=True):
            wrong += [] if label.startswith("size of") else wrong_rows(label, feed, got, recorded[label])
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize(
    ("got", "expected"),
    [(0.0, -0.0), (3.0, np.nan), (np.nan, 3.0), (0.0, 1.5e-8), (2.211e-5, 2.209e-5), (3e38, np.inf)],
)
def test_the_comparison_sees(got, expected):
    assert agrees(np.float32([1e9, got]), np.float32([1e9, expected])).tolist() == [True, False]


def defined_in(table, *modules):
    """The operators whose translation, or what it is made of, comes from one of these modules."""

    def parts(translation):
        return [translation, getattr(translation, "func", None), *getattr(translation, "args", ())]

    homes = {op: {getattr(part, "__module__", None) or "" for part in parts(entry)} for op, entry in table.items()}
    return {op for op in table if {home.rpartition(".")[2] for home in homes[op]} & set(modules)}


def test_each_tensorflow_operator_of_these_kinds_is_recorded():
    paths = [folder / "model.pb" for case, folder in cases().items() if case.startswith("tensorflow")]
    recorded = {node.op for path in paths for node in messages.GraphDef.FromString(path.read_bytes()).node}
    others = """BatchMatMul BatchMatMulV2 BatchMatMulV3 BroadcastGradientArgs Einsum MatMul Multinomial
        PlaceholderWithDefault RandomStandardNormal RandomUniform RandomUniformInt _Dropout"""
    assert defined_in(TENSORFLOW, "arithmetic", "reductions") - recorded == set(others.split())


def test_each_paddle_operator_of_these_kinds_is_recorded():
    programs = [read_program(find_program(folder)) for case, folder in cases().items() if case.startswith("paddle")]
    recorded = {op.type for program in programs for op in program.block.walk()}
    others = "addmm assign_out bmm dot einsum fc matmul matmul_v2 mul mv print rnn_memory_helper share_data"
    missing = defined_in(PADDLE, "elementwise", "formulas", "reductions") - recorded
    assert {op.removeprefix("pd_op.") for op in missing} == set(others.split())
