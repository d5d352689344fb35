"""`prepare` and `run` where there is a card but no CUDA provider: an emulated card, and a real one if there is one."""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
from card import has_card
from emulation import Card, Emulated, build_driver
from test_copies import product
from test_loop_kernels import feeds

import onnxloop
from onnxloop.kernels.compiler import extract_kernels, for_cuda
from onnxloop.passes.journal import Journal, Settings
from onnxloop.runtime import devices
from onnxloop.verify.check import Checker
from support import assert_close, parse, session

pytest.importorskip("nvidia.cu13", reason="needs the cuda extra")
MODEL, FEED = product(8), feeds(8)[2]


def without_provider():
    return mock.patch.object(devices, "_obstacle", lambda: "this ONNX Runtime has no CUDA provider")


def in_child(function, folder):
    with without_provider():
        return function(Emulated(MODEL, folder / "none"))


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    """Runs a function in a process whose NVIDIA driver is the stand-in."""
    folder = tmp_path_factory.mktemp("driver")
    source = for_cuda(*extract_kernels(MODEL, Settings(device="cuda"), Journal())).device
    (folder / "libcuda.so.1").symlink_to(build_driver(source, folder))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, LD_LIBRARY_PATH=str(folder)):
            pool.submit(int).result()  # starts the process
        yield lambda function: pool.submit(in_child, function, folder).result()


def launches(card, prepared):
    return card.counted(lambda: assert_close(prepared(FEED), session(MODEL).run(None, FEED))).launches


def with_gpu_time(milliseconds):
    """The emulation's own speed says nothing."""
    real = Checker.time

    def time(checker, program, seconds, **options):
        timing = real(checker, program, 0.001, **options)
        return replace(timing, after_ms=1.0 if program.device == "cpu" else milliseconds)

    return mock.patch.object(Checker, "time", time)


def choose(card):
    with with_gpu_time(0.5):
        prepared = onnxloop.prepare(MODEL, sample=FEED)
        assert (prepared.device, prepared.check.status, prepared.check.notes) == ("cuda", "passed", [])
        assert launches(card, prepared) and launches(card, pickle.loads(pickle.dumps(prepared)))
        assert onnxloop.run(MODEL, sample=FEED).device.name == "cuda"
    with with_gpu_time(2.0):
        prepared = onnxloop.prepare(MODEL, sample=FEED, check=False)
        assert (prepared.device, launches(card, prepared)) == ("cpu", 0)
        assert "no faster: 2.000 ms against 1.000 ms" in prepared.reason
        assert launches(card, onnxloop.prepare(MODEL, device="cuda", check=False))


def test_the_gpu_is_taken_if_it_is_faster_or_asked_for(call):
    call(choose)


def refuse(card):
    plain = parse("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    assert "there are none" in onnxloop.prepare(plain, check=False).reason
    with pytest.raises(onnxloop.OnnxloopError, match=r"no CUDA provider; .* there are none"):
        onnxloop.prepare(MODEL, device="cuda", as_is=True)
    for old, cause in ((Card(7, 0), "capability 7.5"), (Card(driver=12080), "driver 580")):
        old.insert(card.driver)
        prepared = onnxloop.prepare(MODEL, check=False)
        assert (prepared.device, launches(card, prepared)) == ("cpu", 0) and cause in prepared.reason
    Card().insert(card.driver)


def test_what_keeps_a_model_off_the_gpu_is_named(call):
    call(refuse)


@pytest.mark.gpu
@pytest.mark.skipif(not has_card(), reason="needs a GPU")
def test_on_a_real_card():
    model, (feed,) = product(288), feeds(288, sizes=[(200, 32)])
    with without_provider():
        chosen, asked = (onnxloop.prepare(model, sample=feed, threads=1, device=name) for name in (None, "cuda"))
        result = onnxloop.run(model, sample=feed, device="cuda")
    assert chosen.device == "cuda" or "no faster" in chosen.reason
    assert (asked.device, result.device.name, result.check.status) == ("cuda", "cuda", "passed")
    for prepared in (chosen, asked, pickle.loads(pickle.dumps(asked))):
        assert_close(prepared(feed), session(model).run(None, feed))
