import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxloop
from onnxloop.graph.protos import stored_tensors
from support import STEPS, assert_close, loop, normal, operators, optimized, parse, per_step, session

LENGTH = "shape = Shape(x) n = Gather(shape, zero)"
STATES = ["float[?,?] h = h0 -> next -> last"]
BODY = "row = Gather(x, i) a = MatMul(row, w) b = MatMul(h, r) s = Add(a, b) next = Tanh(s)"


def recurrence(x="T,B", h0="B", width=4):
    weights = {"zero": 0, "w": normal(width, width) / width, "r": normal(width, width, seed=1) / width}
    signature = f"(float[{x},{width}] x, float[{h0},{width}] h0) => (float[?,{width}] last)"
    return loop(signature, STATES, BODY, before=LENGTH, **weights)


def feeds(batches, width=4):
    return [{"x": normal(steps, a, width), "h0": normal(b, width)} for steps in STEPS for a, b in batches]


def is_versioned(model):
    return any(node.name == "version" for node in model.graph.node)


def test_one_row_broadcasts_over_a_batch_of_the_same_name():
    result, _ = optimized(recurrence(), feeds([(3, 3), (1, 3), (3, 1), (0, 1)]))
    assert is_versioned(result) and per_step(result)["Gemm"] == 1


def test_batches_that_only_fit_when_no_step_is_taken():
    optimized(recurrence(), [{"x": normal(0, 2, 4), "h0": normal(3, 4)}])


@pytest.mark.parametrize(("x", "h0"), [("T,B", "C"), ("N,3", "3"), ("?,?", "?")])
def test_no_second_version_without_axes_of_one_name_that_meet(x, h0):
    assert not is_versioned(optimized(recurrence(x, h0), feeds([(3, 3)]))[0])


def test_it_can_be_skipped():
    assert not is_versioned(optimized(recurrence(), feeds([(3, 3), (1, 3)]), skip={"multiversion"})[0])


@pytest.mark.parametrize("verb", [onnxloop.optimize, onnxloop.compile])
def test_one_name_on_every_axis(verb, tmp_path):
    model = recurrence("None,None", "None")
    result = verb(model, tmp_path / "out.onnx", check=False)
    reference = session(recurrence("?,?", "?"))
    for library in {None, result.library_path}:
        options = ort.SessionOptions()  # with ONNX Runtime's own optimizations and reuse of buffers
        if library:
            options.register_custom_ops_library(str(library))
        runner = ort.InferenceSession(result.output, options, providers=["CPUExecutionProvider"])
        for feed in feeds([(7, 7), (2, 2), (1, 9)]):
            assert_close(runner.run(None, feed), reference.run(None, feed))


@pytest.mark.parametrize("verb", [onnxloop.optimize, onnxloop.compile])
def test_names_do_not_mislead_the_runtime_without_a_loop_either(verb, tmp_path):
    """With the Mul gone, ONNX Runtime would read the size of `mask` where that of `ids` is asked for."""
    model = parse(
        """g (float[B,T] ids, float[B,S] mask) => (float[?,?] y) {
            shape = Shape(ids) rows = Gather(shape, zero) one = Mul(rows, unit) first = Unsqueeze(one, axes)
            sizes = Concat<axis = 0>(first, rest) flat = Reshape(mask, sizes) y = Neg(flat) }""",
        zero=0,
        unit=1,
        axes=[0],
        rest=[-1],
    )
    result = verb(model, tmp_path / "out.onnx", check=False)
    runner = ort.InferenceSession(result.output, providers=["CPUExecutionProvider"])
    for rows in (1, 3):
        feed = {"ids": normal(rows, 2), "mask": normal(3, 7)}
        assert_close(runner.run(None, feed), [-feed["mask"].reshape(rows, -1)])


def test_a_model_that_nothing_rewrites_shows_its_names():
    model = parse("g (float[N] a, float[N] b) => (float[?] y) { y = Add(a, b) }")
    assert operators(optimized(model, [{"a": normal(3), "b": normal(1)}])[0]) == {"Add": 1}


def test_a_difference_of_two_namesakes_is_not_zero():
    before = f"{LENGTH} other = Shape(mask) total = Gather(other, zero) past = Sub(total, n)"
    body = "at = Add(i, past) row = Gather(table, at) s = Add(h, row) next = Tanh(s)"
    signature = "(float[S] x, float[S] mask, float[4] h0) => (float[4] last)"
    model = loop(signature, ["float[4] h = h0 -> next -> last"], body, before=before, zero=0, table=normal(16, 4))
    optimized(model, [{"x": normal(n), "mask": normal(n + past), "h0": normal(4)} for n in STEPS for past in (0, 6)])


def test_a_size_computed_in_float32_is_rounded_as_in_the_original():
    before = """shape = Shape(x) size = Gather(shape, zero) real = Cast<to = 1>(size) frames = Div(real, hop)
        whole = Ceil(frames) n = Cast<to = 7>(whole)"""
    states = ["int64 c = zero -> next -> last", "bool y -> ys"]
    body = "at = Mul(i, stride) y = Gather(x, at) next = Add(c, i)"
    numbers = {"zero": 0, "hop": np.float32(2**20), "stride": 2**20}
    model = loop("(bool[T] x) => (int64 last, bool[?] ys)", states, body, before=before, **numbers)
    optimized(model, [{"x": np.ones(size, bool)} for size in (0, 1, 2**21 + 1, 2**24 + 1, 2**24 + 2)])


def test_both_versions_read_one_copy_of_weights_that_a_cell_rearranges():
    model = recurrence(width=64)
    result, _ = optimized(model, feeds([(3, 3), (1, 3)], 64), small=True)
    assert is_versioned(result) and operators(result)["RNN"] == 1
    assert sum(np.prod(tensor.dims) >= 64 * 64 for tensor in stored_tensors(result)) == 2


@pytest.mark.parametrize("verb", [onnxloop.convert, onnxloop.optimize, onnxloop.compile])
def test_a_name_given_twice_is_a_promise(verb, tmp_path):
    result = verb(recurrence("T,B", "C"), tmp_path / "out.onnx", shape={"x": ["T", "N", 4], "h0": ["N", 4]})
    assert not is_versioned(result.model) and not result.left_out
    again = onnxloop.optimize(result.output, check=False).model
    for runner in (session(onnx.load(result.output), result.library_path), session(again)):
        for feed in feeds([(3, 3)]):
            assert_close(runner.run(None, feed), session(recurrence()).run(None, feed))
        with pytest.raises(Exception, match=r"must have one size: axis 0 of h0, axis 1 of x|does not fit"):
            runner.run(None, {"x": normal(2, 3, 4), "h0": normal(1, 4)})


def test_a_promise_is_still_tested_after_choosing_outputs():
    promising = onnxloop.convert(recurrence("T,B", "C"), shape={"x": ["T", "N", 4], "h0": ["N", 4]}).model
    with pytest.raises(Exception, match="must have one size"):
        session(onnxloop.convert(promising, outputs=["last"]).model).run(None, feeds([(3, 1)])[1])


def test_a_promise_does_not_pass_to_the_time_axis_of_a_wrapped_model():
    step = parse("g (float[A,4] x, float[B,4] h) => (float[?,4] next) { s = Add(x, h) next = Tanh(s) }")
    wrapped = onnxloop.wrap(step, slice="x", state={"h": "next"}, shape={"x": ["N", 4], "h": ["N", 4]}).model
    optimized(wrapped, [{"x": normal(steps, 3, 4), "h": normal(3, 4)} for steps in STEPS])


def test_a_damaged_promise_is_one_error():
    onnx.helper.set_model_props(model := recurrence(), {"onnxloop.equal_axes": "[1"})
    with pytest.raises(onnxloop.OnnxloopError, match="not a list of axes"):
        onnxloop.optimize(model, check=False)


def test_an_axis_that_int32_cannot_count_is_an_error():
    model = parse("g (float[N,M] x) => (int64[2] y) { s = Shape(x) n = Cast<to = 6>(s) y = Cast<to = 7>(n) }")
    result, _ = optimized(model, [{"x": np.empty((2**30, 0), "f")}])
    with pytest.raises(Exception, match="too long to count in int32"):
        session(result).run(None, {"x": np.empty((2**31, 0), "f")})


def test_the_inputs_of_a_scan_are_not_cut_to_one_length_where_they_have_it():
    model = parse("""g (float[T,4] x, float[T,4] z, float[4] h0) => (float[4] last) {
        last = Scan(h0, x, z) <num_scan_inputs = 2, body = b (float[4] h, float[4] a, float[4] c) => (float[4] next) {
            e = Exp(a) m = Mul(e, c) s = Add(m, h) next = Sin(s) }> }""")
    result, _ = optimized(model, [{"x": normal(n, 4), "z": normal(n, 4), "h0": normal(4)} for n in STEPS[1:]])
    assert is_versioned(result) and not operators(result)["Range"]
