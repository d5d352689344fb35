"""Raising Loop and Scan to the one view and lowering them again, with no rewrite in between."""

import itertools

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxloop.passes.pipeline import PASSES
from support import STEPS, all_but, assert_close, loop, normal, operators, optimized, parse, session

NOTHING = frozenset(entry.name for entry in PASSES)
FEEDS = [{"n": np.array(n), "x": normal(2, 3)} for n in (-1, *STEPS)]
SIGNATURE = "(int64 n, float[B,3] x) => (float[B,3] y, float[?,B,3] ys)"
STATES = ["float[B,3] h = x -> h2 -> y", "float[B,3] h -> ys"]


def with_runtime_optimizations(model):
    return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


@pytest.mark.parametrize(
    ("axis", "backwards", "out_axis", "flipped"), list(itertools.product((0, -1), (0, 1), (0, 1), (0, 1)))
)
def test_scan_axes_and_directions(axis, backwards, out_axis, flipped):
    model = parse(f"""g (float[?] h0, float[?,?] x) => (float[?] y, float[?,?] ys) {{
        y, ys = Scan(h0, x) <num_scan_inputs = 1, scan_input_axes = [{axis}], scan_input_directions = [{backwards}],
            scan_output_axes = [{out_axis}], scan_output_directions = [{flipped}],
            body = b (float[?] h, float[?] row) => (float[?] h2, float[?] s) {{ h2 = Add(h, row) s = Sin(h2) }}>
    }}""")
    feeds = [{"h0": normal(3), "x": np.moveaxis(normal(n, 3), 0, axis).copy()} for n in STEPS[1:]]
    optimized(model, feeds, skip=NOTHING)


@pytest.mark.parametrize("start", ["", "yes", "no"])
def test_the_condition_of_the_body_always_counts(start):
    model = loop(SIGNATURE, STATES, "h2 = Sin(h) on = Less(i, two)", start=start, yes=True, no=False, two=2)
    optimized(model, FEEDS, skip=NOTHING)


def test_an_empty_stack_has_the_shape_of_its_rows():
    result, _ = optimized(loop(SIGNATURE, STATES, "h2 = Sin(h)"), FEEDS, skip=NOTHING)
    for runner in (session(result), with_runtime_optimizations(result)):
        assert runner.run(None, FEEDS[0])[1].shape == (0, 2, 3)


def test_a_scan_that_may_have_no_steps_is_guarded():
    model = loop(SIGNATURE, STATES, "row = Gather(w, i) h2 = Add(h, row)", w=normal(7, 3))
    result, _ = optimized(model, FEEDS, skip=all_but("slices"))
    assert (operators(result)["If"], operators(result)["Scan"]) == (1, 1)


@pytest.mark.parametrize("position", ["Sub(last, i)", "Sub(i, two)"])
def test_rows_survive_the_optimizer_of_onnx_runtime(position):
    body = f"last = Sub(n, one) at = {position} row = Gather(w, at) h2 = Add(h, row)"
    model = loop(SIGNATURE, STATES, body, w=normal(9, 3), one=1, two=2)
    result, _ = optimized(model, FEEDS, skip=all_but("slices", "hoist"))
    for feed in FEEDS:
        assert_close(with_runtime_optimizations(result).run(None, feed), session(model).run(None, feed))


def test_a_cast_before_a_product_goes_before_the_transpose():
    model = parse(
        """g (float[B,T,2] x) => (double[T,B,3] y, double[T,B,2] z) {
            t = Transpose<perm=[1,0,2]>(x) c = Cast<to=11>(t) y = MatMul(c, w) z = Neg(c) }""",
        w=normal(2, 3, dtype=float),
    )
    result, _ = optimized(model, [{"x": normal(2, steps, 2)} for steps in (0, 1, 7)])
    assert [node.op_type for node in result.graph.node][:2] == ["Cast", "Transpose"]


def test_a_loop_inside_a_function_is_reached():
    inner = loop(SIGNATURE, STATES, "e = Exp(x) h2 = Add(h, e)")
    function = onnx.helper.make_function("local", "F", ["n", "x"], ["y", "ys"], inner.graph.node, inner.opset_import)
    model = parse(f"g {SIGNATURE} {{ y, ys = local.F(n, x) }}")
    model.functions.append(function)
    model.opset_import.add(domain="local", version=1)
    assert "hoist" in optimized(model, FEEDS)[1].rewrites_done()


@pytest.mark.parametrize(("work", "opset"), [("e = Exp(x)", 11), ("e = Exp(h)", 9)])
def test_an_old_opset_is_raised_only_for_a_rewrite(work, opset):
    model = loop(SIGNATURE, STATES, f"{work} s = Sub(h, e) h2 = Tanh(s)", opset=9)
    result, _ = optimized(model, FEEDS, skip=all_but("hoist"))
    assert result.opset_import[0].version == opset


def test_a_scan_keeps_the_shapes_that_were_proven_from_the_step():
    body = "row = Gather(x, i) h2 = Add(h, row) a = Unsqueeze(i, zero) b = Add(a, one) "
    body += "twice = Concat<axis = 1>(x, x) part = Slice(twice, a, b)"
    states = ["float[3] h = h0 -> h2 -> y", "float[1,6] part -> parts"]
    options = {"before": "s = Shape(x) n = Gather(s, k0)", "k0": 0, "zero": [0], "one": [1], "h0": normal(3)}
    model = loop("(float[T,3] x) => (float[3] y, float[T,1,6] parts)", states, body, **options)
    optimized(model, [{"x": normal(n, 3)} for n in STEPS], skip=all_but("slices"))


@pytest.mark.parametrize("dtype", ["bfloat16", "string"])
def test_a_guarded_scan_stacks_other_types(dtype):
    body = f"row = Gather(w, i) s = Add(h, row) t = Cast<to = {getattr(onnx.TensorProto, dtype.upper())}>(s)"
    states = [STATES[0], f"{dtype}[B,3] t -> ts"]
    model = loop(SIGNATURE, states, f"{body} h2 = Cast<to = 1>(t)", after="ys = Cast<to = 1>(ts)", w=normal(7, 3))
    assert operators(optimized(model, FEEDS, skip=all_but("slices"))[0])["Scan"] == 1
