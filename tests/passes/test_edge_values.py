"""Both verbs keep the original's results where integers wrap, floats overflow, or no step is taken."""

import numpy as np
import onnx
import pytest

import onnxloop
from support import STEPS, assert_close, loop, normal, operators, optimized, parse, per_step, reasons, session

TYPES = {"int32": np.int32, "int64": np.int64}
LENGTH = "shape = Shape(x) n = Gather(shape, zero)"


@pytest.fixture
def same(tmp_path):
    """Optimizes and compiles a model, and compares each form with it. Returns the optimized one and its journal."""

    def compare(model, feeds):
        result = onnxloop.compile(model, tmp_path / "out.onnx", check=False)
        for library in {None, result.library_path}:
            runner = session(onnx.load(result.output), library)
            for feed in feeds:
                assert_close(runner.run(None, feed), session(model).run(None, feed))
        return optimized(model, feeds)

    return compare


@pytest.mark.parametrize("kind", TYPES)
def test_a_sum_may_be_less_than_its_term(same, kind):
    text = f"g ({kind} a) => (bool y, {kind} z) {{ b = Add(a, k) y = Less(b, a) m = Max(b, a) z = Sub(m, a) }}"
    dtype = TYPES[kind]
    same(parse(text, k=dtype(1000)), [{"a": np.array(a, dtype)} for a in (0, np.iinfo(dtype).max - 5)])


@pytest.mark.parametrize("kind", TYPES)
def test_a_counter_wraps(same, kind):
    dtype, states = TYPES[kind], [f"{kind} c = start -> next -> last", "double y -> ys"]
    signature = f"({kind} start, int64 n) => ({kind} last, double[?] ys)"
    model = loop(signature, states, "next = Add(c, one) y = Cast<to = 11>(next)", one=dtype(1))
    starts = [np.array(start, dtype) for start in (0, np.iinfo(dtype).max - 2)]
    result, _ = same(model, [{"start": start, "n": np.array(n)} for start in starts for n in STEPS])
    assert not per_step(result)["Add"]


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(("test", "stride"), [("Less", 1), ("Less", 2), ("LessOrEqual", 1), ("Greater", -3)])
def test_a_bound_at_the_end_of_its_type(same, kind, test, stride):
    dtype, states = TYPES[kind], [f"{kind} c = start -> c2 -> count", "float h = x -> next -> last"]
    signature = f"({kind} start, {kind} bound, float x, int64 n) => ({kind} count, float last)"
    body = f"c2 = Add(c, stride) next = Cos(h) on = {test}(c2, bound)"
    model = loop(signature, states, body, before=f"first = {test}(start, bound)", start="first", stride=dtype(stride))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = [np.array(number, dtype) for number in (low, low + 4, -5, 0, 5, high - 4, high)]
    feeds = [{"start": a, "bound": b, "x": normal(), "n": np.array(9)} for a in numbers for b in numbers]
    result, _ = same(model, feeds)
    assert not per_step(result)[test]  # the usual numbers still get a trip count


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean", "ReduceProd", "ReduceL1", "ReduceSumSquare"])
def test_integer_reductions_saturate(same, kind, reduction):
    dtype, states = TYPES[kind], [f"{kind}[4] h = h0 -> next -> last", f"{kind} y -> ys"]
    body = f"row = Gather(x, i) next = Min(h, row) y = {reduction}<keepdims = 0>(next)"
    model = loop(
        f"({kind}[T,4] x, {kind}[4] h0) => ({kind}[4] last, {kind}[?] ys)", states, body, before=LENGTH, zero=0
    )
    big = np.iinfo(dtype).max // 4 * 3 + 3
    rows = np.array([[big] * 4, [big, 4096, 0, 0], [-7, 2, 0, 0], [-big] * 4], dtype)
    same(model, [{"x": rows[:steps], "h0": rows[0]} for steps in (0, 1, 4)])


@pytest.mark.parametrize("operator", ["Sub", "MatMul", "Concat<axis = 1>"])
@pytest.mark.parametrize("place", ["invariant", "input", "output"])
def test_shapes_that_clash_only_matter_once_a_step_is_taken(same, operator, place):
    work = f"k = {operator}(keys, other)"
    keys = {"invariant": "Identity(x0)", "input": "Gather(x, i)", "output": "Identity(next)"}[place]
    advance = "next = Cos(h)" if place == "output" else "m = ReduceMax(k) s = Add(h, m) next = Cos(s)"
    lines = [f"keys = {keys}", work, advance] if place != "output" else [advance, f"keys = {keys}", work]
    signature = "(float[T,A,B] x, float[C,D] x0, float[E,F] other) => (float[?,?] last, float[?,?,?] ks)"
    states = ["float[?,?] h = x0 -> next -> last", "float[?,?] k -> ks"]
    model = loop(signature, states, " ".join(lines), before=LENGTH, zero=0)
    feeds = [{"x": normal(steps, 3, 3), "x0": normal(3, 3), "other": normal(3, 3)} for steps in STEPS]
    result, _ = same(model, [*feeds, feeds[0] | {"other": normal(2, 2)}])
    assert not per_step(result)[operator.partition("<")[0]]


def test_an_output_modulo_zero_is_no_error_without_steps(same):
    states = ["int64[2] h = h0 -> next -> last", "int64[2] y -> ys"]
    signature = "(int64 n, int64[2] h0, int64[2] m) => (int64[2] last, int64[?,2] ys)"
    model = loop(signature, states, "next = Mul(h, h0) y = Mod(next, m)")
    feeds = [{"n": np.array(n), "h0": np.array([2, 3]), "m": np.array([5, 7 * bool(n)])} for n in STEPS]
    assert not per_step(same(model, feeds)[0])["Mod"]


@pytest.mark.parametrize("unrolled", [False, True])
def test_float16_work_is_not_rounded_on_its_way(same, unrolled):
    step = """row{0} = Gather(x, {1}) a{0} = Mul({2}, {2}) b{0} = Mul(row{0}, row{0}) s{0} = Add(a{0}, b{0})
        {3} = Sqrt(s{0})"""
    signature, sizes = "(float16[T,4] x, float16[4] h0) => (float16[4] h9)", STEPS
    model = loop(
        signature, ["float16[4] h = h0 -> next -> h9"], step.format("", "i", "h", "next"), before=LENGTH, zero=0
    )
    if unrolled:
        lines = " ".join(step.format(k, f"at{k}", f"h{k}", f"h{k + 1}") for k in range(9))
        model, sizes = parse(f"g {signature.replace('T', '9')} {{ {lines} }}", **{f"at{k}": k for k in range(9)}), [9]
    result, _ = same(model, [{"x": np.float16(300 * normal(n, 4)), "h0": np.zeros(4, "e")} for n in sizes])
    assert per_step(result)["Mul"] == 1


def test_float16_stays_as_it_is_where_nothing_moves():
    model = parse("g (float16[N] x) => (float16[N] y) { a = Mul(x, x) y = Sqrt(a) }")
    assert not operators(optimized(model, [{"x": np.float16(300 * normal(4))}])[0])["Cast"]


@pytest.mark.parametrize("operator", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("width", [3, 40])
def test_the_position_in_a_vector_is_that_of_its_first_nan(same, operator, width):
    states = ["int64 h = zero -> next -> last", "int64 z -> ys"]
    body = f"""row = Gather(x, i) y = {operator}<keepdims = 0>(row) both = Mul(h, y) next = Add(both, y)
        other = Neg(row) z = {operator}<keepdims = 0>(other)"""
    model = loop(f"(float[T,{width}] x) => (int64 last, int64[?] ys)", states, body, before=LENGTH, zero=0)
    x = normal(7, width)
    x[0, 0], x[1, 1:], x[2, -1], x[3, :2] = np.nan, np.nan, np.nan, (np.inf, np.nan)
    assert per_step(same(model, [{"x": x[:steps]} for steps in STEPS])[0])[operator] == 1  # the other is batched


def test_a_linear_recurrence_that_grows_is_not_blocked(same):
    body = "a = Gather(x, i) b = Sub(one, a) p = Mul(a, h) next = Add(p, b)"  # 1 is a fixed point, but not a stable one
    states = ["float[1] h = h0 -> next -> last", "float[1] next -> ys"]
    numbers = {"zero": 0, "one": np.float32(1), "h0": np.ones(1, "f")}
    model = loop("(float[T,1] x) => (float[1] last, float[?,1] ys)", states, body, before=LENGTH, **numbers)
    result, journal = same(model, [{"x": np.full((n, 1), a, "f")} for n in (0, 1, 90) for a in (0.75, 1.625, -1.625)])
    assert "linear-scans" in journal.rewrites_done() and not reasons(journal, "linear-scans")
    assert operators(result)["Scan"] > 1


def test_a_scan_over_the_elements_of_a_sequence(same):
    scan = """end, running = Scan(eye, part) <num_scan_inputs = 1, body = step (float[3,3] p, float[3,3] r) =>
        (float[3,3] q, float[3,3] o) { q = MatMul(p, r) o = Identity(q) }>"""
    text = f"""g (float[N,3,3] x, int64[K] counts) => (float[N,3,3] y) {{ parts = SplitToSequence(x, counts)
        done = SequenceMap(parts) <body = each (float[?,3,3] part) => (float[?,3,3] running) {{ {scan} }}>
        y = ConcatFromSequence<axis = 0>(done) }}"""
    feeds = [{"x": normal(sum(counts), 3, 3), "counts": np.array(counts)} for counts in ([1], [2, 5])]
    same(parse(text, eye=np.eye(3, dtype="f")), feeds)


@pytest.mark.parametrize("verb", [onnxloop.optimize, onnxloop.compile])
def test_an_input_of_unknown_rank(verb, tmp_path):
    model = parse("g (float[] x) => (float[?,4] y) { r = Reshape(x, rows) a = Sin(r) y = Add(a, r) }", rows=[-1, 4])
    assert not model.graph.input[0].type.tensor_type.HasField("shape")
    result = verb(model, tmp_path / "out.onnx")
    for feed in ({"x": normal(8)}, {"x": normal(3, 2, 2)}):
        assert_close(session(result.model, result.library_path).run(None, feed), session(model).run(None, feed))
