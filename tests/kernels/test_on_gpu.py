"""CUDA kernels from plain ONNX Runtime, on a real GPU."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from card import has_card, on_card
from kernel_support import EXAMPLES, example_feed
from test_copies import SHAPE_AS_DATA, counted_down, neighbours, product
from test_loop_kernels import feeds
from test_sessions import countdown, feed

from support import assert_close, normal, parse, session

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_card(), reason="needs a GPU")]


def compare(runner, model, inputs, threads=1):
    original = session(model)
    with ThreadPoolExecutor(threads) as pool:
        assert_close(list(pool.map(lambda x: runner.run(None, x), inputs)), [original.run(None, x) for x in inputs])


@pytest.mark.parametrize("folder", EXAMPLES, ids=lambda folder: folder.name)
def test_the_driver_takes_the_ptx(tmp_path, folder):
    model = onnx.load(folder / "model.onnx")
    compare(on_card(model, tmp_path, capabilities=()), model, [example_feed(folder)])


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (product(288), feeds(288) * 20),
        (product(1184), feeds(1184, sizes=[(4, 2), (9, 1)]) * 20),
        (neighbours(), [counted_down(steps) for steps in range(1, 200)]),
        (parse(SHAPE_AS_DATA), [{"x": normal(rows, 5, 2)} for rows in range(1, 99)]),
    ],
    ids=["group", "large group", "neighbours", "shape"],
)
def test_threads_share_a_session(tmp_path, model, inputs):
    compare(on_card(model, tmp_path), model, inputs, threads=8)


def test_a_long_run_and_then_a_wide_one(tmp_path):
    runner = on_card(countdown(), tmp_path)
    assert np.array_equal(runner.run(None, feed(300_000, 1))[2][-1], normal(1, 64))
    compare(runner, countdown(), [feed(1, 512), feed(2, 4, 2**18), feed(1, 1)])


def test_sessions_come_and_go_under_one_path(tmp_path):
    kept = on_card(countdown("Sin"), tmp_path)
    for function in ("Cos", "Tanh", "Cos"):
        compare(on_card(countdown(function), tmp_path), countdown(function), [feed(3, 2)])
        gc.collect()
    compare(kept, countdown("Sin"), [feed(3, 2)])


def test_a_process_may_end_with_a_session_open(tmp_path):
    on_card(countdown(), tmp_path)
    script = f"""import ctypes, pathlib, test_sessions
from onnxloop.runtime.session import BY_COPY, Program, open_session
folder = pathlib.Path({str(tmp_path)!r})
runner = open_session(Program(folder / "card.onnx", folder / "card.so", device=BY_COPY))
runner.run(None, test_sessions.feed(3, 2))
ctypes.pythonapi.Py_IncRef(ctypes.py_object(runner))"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)
