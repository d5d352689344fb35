"""A session stays sound from run to run, and beside later results of `compile`."""

import ctypes
import gc
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from kernel_support import sessions

import onnxloop
from support import assert_close, loop, normal, session

LARGEST = np.array(2**63 - 1)


def countdown(function="Neg"):
    """It stacks its state until `left` has run out, which only the run can tell."""
    return loop(
        "(int64 n, float left, float[B,W] h0) => (float[B,W] last, float end, float[?,B,W] rows)",
        ["float[B,W] h = h0 -> next -> last", "float k = left -> less -> end", "float[B,W] next -> rows"],
        f"next = {function}(h) less = Sub(k, one) on = Greater(less, none)",
        start="yes",
        yes=np.True_,
        one=np.float32(1),
        none=np.float32(0),
    )


def feed(steps, batch, width=64):
    return {"n": LARGEST, "left": np.array(steps, np.float32), "h0": normal(batch, width)}


def megabytes():
    """Those in use. The size of the process would also count what malloc has got back and keeps."""

    class Info(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CFUNCTYPE(Info)(("mallinfo2", ctypes.CDLL(None)))
    *_, mapped, _, _, on_heap, _, _ = mallinfo().counts
    return (mapped + on_heap) >> 20


def test_rows_outgrow_the_capacity_on_every_device(tmp_path):
    model = countdown()
    feeds = [feed(3, 1), feed(1, 0), feed(70, 64), feed(2, 1100, 256), feed(1, 1)]
    for runner in sessions(model, tmp_path)[1].values():
        for inputs in feeds:
            assert_close(runner.run(None, inputs), session(model).run(None, inputs))


@pytest.mark.skipif(sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="asks glibc")
def test_memory_follows_the_steps_that_a_run_takes(tmp_path):
    result = onnxloop.compile(countdown(), tmp_path / "out.onnx", check=False)
    options = ort.SessionOptions()
    options.enable_cpu_mem_arena = False  # it would keep the outputs' memory
    options.register_custom_ops_library(str(result.library_path))
    runner = ort.InferenceSession(result.output, options, providers=["CPUExecutionProvider"])
    runner.run(None, feed(1, 1))
    before = megabytes()
    assert runner.run(None, feed(300_000, 1))[2].shape == (300_000, 1, 64)
    assert megabytes() > before + 64
    for inputs in (feed(1, 512), feed(2, 4, 2**18)):
        assert_close(runner.run(None, inputs), session(countdown()).run(None, inputs))
    runner.run(None, feed(1, 1))
    assert megabytes() < before + 64


def test_compiling_again_to_a_path_that_is_in_use(tmp_path):
    def without_fallback(result):
        model = onnx.load(result.output)
        del model.functions[:]
        return model

    runs = {}
    for function in ("Sin", "Cos", "Tanh"):
        result = onnxloop.compile(countdown(function), tmp_path / "out.onnx", check=False)
        prepared = onnxloop.prepare(without_fallback(result), library=result.library_path, device="cpu")
        runs[function] = session(without_fallback(result), tmp_path / "out.kernels.so"), prepared
        gc.collect()
        for name, (plain, prepared) in runs.items():
            expected = session(countdown(name)).run(None, feed(3, 2))
            assert_close(plain.run(None, feed(3, 2)), expected)
            assert_close(prepared(feed(3, 2)), expected)
