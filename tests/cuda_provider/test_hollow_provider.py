"""Our table, predictions and prepared models against the real CUDA provider, over libraries that compute nothing."""

import ctypes
import pickle
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version

import hollow_cuda
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hollow_cuda import counted
from list_kernels import listing
from test_cuda_shaping import MODELS, recurrent

import onnxloop
from onnxloop.provider.placement import Cost, place
from onnxloop.provider.table import TABLE
from onnxloop.runtime.engine import Replay
from support import assert_close, loop, normal, parse, session

pytestmark = pytest.mark.skipif(not hollow_cuda.POSSIBLE, reason="needs onnxruntime-gpu on Linux")
STORED = TABLE.read_text(encoding="utf-8").splitlines()
same_release = pytest.mark.skipif(
    not hollow_cuda.POSSIBLE or version("onnxruntime-gpu") not in STORED[0], reason="the table is of another release"
)


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    with hollow_cuda.process(tmp_path_factory.mktemp("hollow")) as call:
        yield call


def cuda_session(model, library=None, setting=None):
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if setting:
        options.add_session_config_entry("onnxloop.device", setting)
    if library:
        options.register_custom_ops_library(str(library))
    return ort.InferenceSession(model.SerializeToString(), options, ["CUDAExecutionProvider"], enable_fallback=False)


def operators_on_cpu(model):
    return left_to_cpu(cuda_session(model))


def left_to_cpu(runner):
    parts = [part for part in runner.get_provider_graph_assignment_info() if part.ep_name.startswith("CPU")]
    return Counter(node.op_type for part in parts for node in part.get_nodes())


def counts_per_step(model):
    run = partial(cuda_session(model).run, None)
    feeds = [{"h": normal(2, 3), "x": normal(steps, 3)} for steps in (3, 3, 4)]
    _, fewer, more = (counted(partial(run, feed)) for feed in feeds)
    return {name: more[name] - fewer[name] for name in more}


@same_release
def test_the_table_is_the_providers(call):
    assert call(listing) == STORED


@same_release
def test_nodes_are_placed_as_predicted(call):
    models = [onnx.load(path) for path in MODELS]
    models += [onnxloop.optimize(model, device="cuda", check=False).model for model in models]
    models += [recurrent("GRU", "")[0], recurrent("LSTM", "", peepholes=True)[0], recurrent("LSTM", ", clip=1.0")[0]]
    for model in models:
        nodes = [node for placement in place(model) for node in placement.nodes]
        assert call(operators_on_cpu, model) == Counter(node.operator for node in nodes if node.device == "cpu")


@same_release
@pytest.mark.parametrize("body", ["b = Sin(s) t = Cos(b)", "r = Gather(x, i) a = Add(s, r) b = Tan(a) t = Mul(a, b)"])
def test_steps_cost_what_is_predicted(call, body):
    signature = "(float[2,3] h, float[T,3] x) => (float[2,3] last, float[2,3] other)"
    steps = "sizes = Shape(x) n = Gather(sizes, zero)"  # computed on the host, and so for real
    original = loop(
        signature, ["float[2,3] s = h -> t -> last", "float[2,3] unread = h -> b -> other"], body, before=steps, zero=0
    )
    for model in (original, onnxloop.optimize(original, device="cuda", check=False).model):
        real, predicted = call(counts_per_step, model), place(model)[1].cost
        assert predicted.copies == real["uploads"] + real["downloads"]
        assert predicted.synchronizations == real["synchronizations"] + real["downloads"]  # which block too
    assert predicted == Cost(real["launches"] + real["device_copies"], 0, 0)


def delay(size):
    """It only copies, so its results are right here too."""
    kind = f"float[{size}]"
    return parse(f"g ({kind} x, {kind} h) => ({kind} y, {kind} h2) {{ y = Identity(h) h2 = Identity(x) }}")


class OnDevice:
    """A CUDA tensor of another library."""

    def __init__(self, array):
        self.value, self.streams = ort.OrtValue.ortvalue_from_numpy(array, "cuda"), []
        self.__dlpack_device__ = self.value.__dlpack_device__

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self.value.__dlpack__()


def use_prepared(size):
    prepared, rows = onnxloop.prepare(delay(size), as_is=True), normal(4, 3)
    assert (prepared.device, prepared.replays) == ("cuda", size == 3)
    results = [prepared({"x": rows[0], "h": rows[1]}), prepared({"x": rows[2], "h": rows[3]})]
    assert_close(results, [[rows[1], rows[0]], [rows[3], rows[2]]])

    feed, results = {"x": OnDevice(rows[0]), "h": OnDevice(rows[1])}, []
    counts = counted(lambda: results.extend(prepared(feed, on_device=True)))
    assert (counts["uploads"], counts["downloads"], counts["replays"]) == (0, 0, size == 3) and feed["x"].streams == [1]
    prepared({"x": rows[2], "h": rows[3]})
    assert [value.device_name() for value in results] == ["cuda", "cuda"]
    assert_close([value.numpy() for value in results], [rows[1], rows[0]])
    assert_close(onnxloop.prepare(delay(size), device="cpu", as_is=True)(feed), [rows[1], rows[0]])

    streams = [prepared.stream({"h": "h2"}, {"h": start}) for start in (feed["h"], rows[3])]
    assert_close([stream({"x": x})[0] for x in rows[:3] for stream in streams], list(rows[[1, 3, 0, 0, 1, 1]]))
    counts = counted(lambda: streams[0]({"x": rows[3]}))
    assert (counts["uploads"], counts["downloads"]) == (1, 1)
    assert_close([feed["h"].value.numpy(), *pickle.loads(pickle.dumps(streams[0]))({"x": rows[0]})], [rows[1], rows[3]])

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda row: prepared({"x": row, "h": row})[0], rows)), list(rows))
    for bad in (rows[0].view(np.int32), rows[:1]):
        with pytest.raises(onnxloop.OnnxloopError, match="does not run on these inputs"):
            prepared({"x": bad, "h": rows[0]})
    assert prepared._engine._session.get_provider_options()["CUDAExecutionProvider"]["use_tf32"] == "0"


@pytest.mark.parametrize("size", ["N", 3])
def test_a_prepared_model_moves_only_what_is_in_the_wrong_place(call, size):
    call(use_prepared, size)


def launches_of_a_compiled_loop():
    body = "r = Gather(x, zero) a = Add(s, r) t = Sin(a)"
    model = loop("(float[2,3] h, float[9,3] x) => (float[2,3] y)", ["float[2,3] s = h -> t -> y"], body, n=9, zero=0)
    prepared, feed = onnxloop.prepare(model, device="cuda"), {"h": normal(2, 3), "x": normal(9, 3)}
    prepared(feed)
    with ThreadPoolExecutor(1) as other_thread:
        plain = counted(lambda: other_thread.submit(prepared, feed).result())
    return prepared.check.notes, plain["launches"], counted(lambda: prepared(feed))["replays"]


def test_the_provider_launches_and_replays_a_compiled_loop(call):
    pytest.importorskip("nvidia.cu13")
    notes = ["the check ran on the CPU provider; the CUDA kernels were not run"]
    assert call(launches_of_a_compiled_loop) == (notes, 1, 1)


def first_calls_together():
    models, start = [onnxloop.prepare(delay(size), as_is=True) for size in (3, "N")], threading.Barrier(8)

    def first_call(number):
        start.wait()
        time.sleep(number * 0.005)
        assert_close(
            models[number % 3 == 2]({"x": normal(3), "h": normal(3, seed=number)})[:1], [normal(3, seed=number)]
        )

    with ThreadPoolExecutor(8) as pool:
        return counted(lambda: list(pool.map(first_call, range(8))))["forbidden"], models[0].replays


def test_other_threads_wait_for_a_capture_to_end(call):
    assert call(first_calls_together) == (0, True)


def run_compiled(model, feed, folder, card=None, setting=None):
    """The launches of one run under the CUDA provider, the kernels that it left to the CPU, and the outputs."""
    result = onnxloop.compile(model, folder / "out.onnx", device="cuda", check=False)
    facts = (ctypes.c_int * 5).in_dll(ctypes.CDLL("libcuda.so.1"), "card")
    usual, facts[:] = facts[:], card or facts[:]
    runner, outputs = cuda_session(result.model, result.library_path, setting), []
    launches = counted(lambda: outputs.extend(runner.run(None, feed)))["launches"]
    facts[:] = usual
    return launches, sum(op.startswith("kernel_") for op in left_to_cpu(runner).elements()), outputs


@pytest.mark.parametrize("setting", [None, "cuda"])
def test_a_kernel_that_reads_a_shape_as_data_stays_on_the_device(call, tmp_path, setting):
    pytest.importorskip("nvidia.cu13")
    text = "g (float[B,N,2] x) => (float[B,N,2] y) { s = Shape<end=2>(x) f = Cast<to=1>(s) a = Div(x, f)"
    model = parse(text + " b = Sin(a) y = Softmax(b) }")
    assert call(run_compiled, model, {"x": normal(3, 5, 2)}, tmp_path, None, setting)[:2] == (1, 0)


@pytest.mark.parametrize("card", [(7, 0, 32, 65536, 13000), (9, 0, 32, 65536, 12080), (9, 0, 1, 65536, 13000)])
def test_a_kernel_that_the_card_cannot_run_is_placed_on_the_cpu(call, tmp_path, card):
    pytest.importorskip("nvidia.cu13")
    signature, body = "(float[1,288] h) => (float[1,288] y)", "m = MatMul(s, w) t = Sin(m)"
    model = loop(signature, ["float[1,288] s = h -> t -> y"], body, n=9, w=normal(288, 288) / 32)
    launches, on_cpu, outputs = call(run_compiled, model, feed := {"h": normal(1, 288)}, tmp_path, card)
    assert (launches, on_cpu) == (0, 1)
    assert_close(outputs, session(model).run(None, feed))


def prepared_on_an_old_driver():
    facts = (ctypes.c_int * 5).in_dll(ctypes.CDLL("libcuda.so.1"), "card")
    model = loop("(float[3] h) => (float[3] y)", ["float[3] s = h -> t -> y"], "t = Sin(s)", n=9)
    usual, facts[-1] = facts[-1], 12080
    prepared = onnxloop.prepare(model, check=False)
    facts[-1] = usual
    assert_close(prepared({"h": normal(3)}), session(model).run(None, {"h": normal(3)}))
    return prepared.reason, prepared.replays


def test_prepare_says_why_its_kernels_are_on_the_cpu(call):
    pytest.importorskip("nvidia.cu13")
    assert call(prepared_on_an_old_driver) == ("the kernels need NVIDIA driver 580 or later, and run on the CPU", False)


def replays(text):
    return onnxloop.prepare(parse(text), as_is=True).replays


@pytest.mark.parametrize(
    "text",
    [
        "g (float[6] x, int64[2] s) => (float[?,?] y) { y = Reshape(x, s) }",
        "g (float[6] x, int64[2] s) => (float[?,?] y) { t = Neg(s) y = Reshape(x, t) }",
        "g (float[6] x) => (float[6] y) { y = RandomUniformLike(x) }",
        "g (float[6] x) => (int64[1,?] y) { y = NonZero(x) }",
        "g (int32[6] x) => (int32[6] y) { a = Neg(x) y = Relu(a) }",
    ],
)
def test_what_a_replay_would_freeze_is_not_replayed(call, text):
    assert not call(replays, text)


def survive_a_failed_capture():
    prepared = onnxloop.prepare(delay(3), as_is=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Replay, "run", lambda *_: 1 / 0)
        assert_close(prepared({"x": normal(3), "h": -normal(3)}), [-normal(3), normal(3)])
    assert not prepared.replays


def test_a_failed_capture_gives_way_to_a_plain_run(call):
    call(survive_a_failed_capture)


def run_on_cuda():
    result = onnxloop.run(delay(3), against=delay(3))
    return result.device.name, result.check.status


def test_run_uses_cuda_by_default(call):
    assert call(run_on_cuda) == ("cuda", "passed")
