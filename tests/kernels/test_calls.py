"""Steps that call ONNX Runtime's operators, and steps whose layers share a procedure."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from kernel_support import NO_REWRITES, compiled, programs_of, sessions

from onnxloop.kernels import procedures
from onnxloop.kernels.ir import Call, Invoke, walk
from onnxloop.kernels.verifier import verify
from support import assert_close, loop, normal, reasons, session

SIGNATURE = "(float[T,B,4,6,6] x, float[B,4,6,6] h0, int64 n) => (float[B,4,6,6] y)"
FEEDS = [{"x": normal(n, b, 4, 6, 6), "h0": normal(b, 4, 6, 6), "n": np.array(n)} for n, b in ((0, 2), (1, 1), (9, 3))]


def stepping(lines, **weights):
    body = f"row = Gather(x, i) sum = Add(h, row) {lines} next = Tanh(z)"
    return loop(SIGNATURE, ["float[B,4,6,6] h = h0 -> next -> y"], body, **weights)


def statements(model, kind, **settings):
    programs, _ = programs_of(model, **settings)
    for program in programs:
        verify(program)
    return [statement for program in programs for statement in walk(program.body) if isinstance(statement, kind)]


@pytest.mark.parametrize(
    "lines",
    [
        "z = MaxPool<kernel_shape=[3,3],pads=[1,1,1,1]>(sum)",
        "z = LRN<size=3,alpha=0.5>(sum)",
        'wide = Resize<mode="cubic">(sum, , twice) z = MaxPool<kernel_shape=[2,2],strides=[2,2]>(wide)',
    ],
)
def test_a_step_calls_what_kernels_lack(tmp_path, lines):
    model = stepping(lines, twice=np.array([1, 1, 2, 2], np.float32))
    compiled(model, FEEDS, tmp_path, whole=False, cuda=False)
    assert statements(model, Invoke)
    assert not statements(model, Invoke, device="cuda")


@pytest.mark.parametrize("width, calls", [(8, 1), (64, 0)])
def test_only_a_tiny_product_is_called(tmp_path, width, calls):
    body = "next = QLinearMatMul(h, scale, zero, w, small, zero, scale, zero)"
    weights = {"scale": np.float32(0.5), "small": np.float32(1 / 256), "zero": np.uint8(128)}
    weights["w"] = np.random.default_rng(0).integers(0, 256, (width, width), np.uint8)
    kind = f"uint8[2,{width}]"
    model = loop(f"({kind} x, int64 n) => ({kind} y)", [f"{kind} h = x -> next -> y"], body, **weights)
    assert len(statements(model, Invoke)) == calls
    if calls:
        feeds = [{"x": weights["w"][:2], "n": np.array(n)} for n in (0, 1, 9)]
        compiled(model, feeds, tmp_path, whole=False, cuda=False)


def test_a_call_on_a_state_that_grows(tmp_path):
    body = "hard = Hardmax<axis=1>(keys) mean = ReduceMean<axes=[1]>(hard) more = Concat<axis=1>(keys, mean)"
    model = loop("(float[B,P,5] x, int64 n) => (float[B,S,5] y)", ["float[?,?,5] keys = x -> more -> y"], body)
    feeds = [{"x": normal(2, 3, 5), "n": np.array(n)} for n in (0, 1, 9)]
    compiled(model, feeds, tmp_path, whole=False, cuda=False)
    assert statements(model, Invoke)


def test_a_seeded_generator_gives_the_same_numbers(tmp_path):
    model = stepping("noise = RandomNormalLike<seed=3.0>(sum) z = Add(sum, noise)")
    assert statements(model, Invoke)
    for runner in sessions(model, tmp_path, cuda=False)[1].values():
        assert_close(runner.run(None, FEEDS[2]), session(model).run(None, FEEDS[2]))


@pytest.mark.parametrize("second, calls", [("Sub(one, one)", 1), ("RandomUniformLike(sum)", 0)])
def test_generators_without_a_seed_stay_apart(tmp_path, second, calls):
    model = stepping(f"one = RandomUniformLike(sum) two = {second} d = Sub(one, two) s = Sin(d) z = Mul(s, s)")
    assert len(statements(model, Invoke)) == calls
    for runner in sessions(model, tmp_path, cuda=False)[1].values():
        first, again = (runner.run(None, FEEDS[2])[0] for _ in range(2))
        assert first.any() and (first != again).any()


def test_a_result_whose_size_data_decides_keeps_the_loop_out():
    lines = "few = Unique(sum) mean = ReduceMean<keepdims=0>(few) z = Sub(sum, mean)"
    _, journal = programs_of(stepping(lines))
    assert "kernels have no Unique" in reasons(journal, "kernels")


def test_the_error_of_a_call_is_onnx_runtimes_own(tmp_path):
    body = "lengths = Gather(counts, i) next = ReverseSequence(h, lengths)"
    model = loop(
        "(float[3,2] x, int64[T,2] counts, int64 n) => (float[3,2] y)", ["float[3,2] h = x -> next -> y"], body
    )
    assert statements(model, Invoke)
    good = {"x": normal(3, 2), "counts": np.array([[3, 2], [1, 3]]), "n": np.array(2)}
    for runner in sessions(model, tmp_path, cuda=False)[1].values():
        with pytest.raises(Exception, match="sequence length"):
            runner.run(None, good | {"counts": np.array([[3, 2], [1, 7]])})
        assert_close(runner.run(None, good), session(model).run(None, good))


def layered(activations, scales):
    """Each layer attends to a cache of its own."""
    layer = """q{0} = MatMul(v{0}, w{0}) c{0}_next = Concat<axis=1>(c{0}, q{0})
        t{0} = Transpose<perm=[0,2,1]>(c{0}_next)
        s{0} = MatMul(q{0}, t{0}) p{0} = Softmax(s{0}) m{0} = MatMul(p{0}, c{0}_next) a{0} = {2}(m{0})
        k{0} = Mul(a{0}, scale{0}) v{1} = Add(k{0}, v{0})"""
    numbers = range(len(activations))
    lines = " ".join(layer.format(k, k + 1, op) for k, op in enumerate(activations))
    states = [
        "float[B,1,20] v0 = x -> last -> y",
        *(f"float[B,?,20] c{k} = past -> c{k}_next -> end{k}" for k in numbers),
    ]
    weights = {f"w{k}": normal(20, 20, seed=k) / 4 for k in numbers} | {
        f"scale{k}": np.float32(scales[k]) for k in numbers
    }
    signature = "(float[B,1,20] x, float[B,P,20] past, int64 n) => (float[B,1,20] y)"
    return loop(signature, states, f"{lines} last = Tanh(v{len(activations)})", **weights)


@pytest.fixture
def short_layers(monkeypatch):
    monkeypatch.setattr(procedures, "LONG_STEP", 16)
    monkeypatch.setattr(procedures, "_SHORTEST_LAYER", 8)


@pytest.mark.parametrize("scales", [[0.5] * 5, [0.5, 0.25, 0.3, 0.5, 0.7]], ids=["equal", "differing numbers"])
def test_layers_share_a_procedure(tmp_path, short_layers, scales):
    model = layered(["Sin"] * 5, scales)
    feeds = [{"x": normal(b, 1, 20), "past": normal(b, 3, 20), "n": np.array(n)} for n, b in ((0, 1), (1, 2), (7, 3))]
    compiled(model, feeds, tmp_path, whole=False, skip=NO_REWRITES)
    calls = statements(model, Call, skip=NO_REWRITES)
    assert len(calls) >= 4 and len({id(call.procedure) for call in calls}) == 1


def test_layers_that_differ_or_are_few_share_nothing(short_layers, monkeypatch):
    assert not statements(layered(["Sin", "Cos", "Erf", "Tanh"], [1.5] * 4), Call, skip=NO_REWRITES)
    monkeypatch.undo()
    assert not statements(layered(["Sin"] * 5, [1.5] * 5), Call, skip=NO_REWRITES)


@pytest.mark.parametrize("threads", [2, 5])
def test_many_callers_share_the_threads_of_a_run(tmp_path, threads):
    body = "p = MatMul(h, w) row = Gather(x, i) sum = Add(p, row) next = Tanh(sum)"
    signature = "(float[T,1,1024] x, float[1,1024] h0, int64 n) => (float[1,1024] y)"
    model = loop(signature, ["float[1,1024] h = h0 -> next -> y"], body, w=normal(1024, 1024) / 64)
    feeds = [{"x": normal(n, 1, 1024), "h0": normal(1, 1024), "n": np.array(n)} for n in (0, 1, 30, 7)] * 10
    runners = sessions(model, tmp_path, cuda=False, threads=threads)[1]
    function, runner = runners.pop("function"), next(iter(runners.values()))
    with ThreadPoolExecutor(4) as callers:
        for feed, got in zip(feeds, callers.map(partial(runner.run, None), feeds), strict=True):
            assert_close(got, function.run(None, feed))
