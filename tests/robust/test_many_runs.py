"""A compiled model in a server: many threads, many runs, one session."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from robust_support import recurrence

import onnxloop
from support import assert_close, loop, normal, operators, session

THREADS, RUNS, MOST_GROWTH = 8, 10_000, 1 << 20  # a leak of 105 bytes a run would show


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def early_exit():
    """Its stack outgrows the first capacity that the kernel guesses, while other threads use that."""
    return loop(
        "(float[T,32] x, float[32] h0) => (float[32] h, float[S,32] hs)",
        ["float[32] s = h0 -> t -> h", "float spent = none -> more -> total", "float[32] t -> hs"],
        "q = MatMul(s, w) t = Cos(q) more = Add(spent, one) on = Less(more, budget)",
        before="size = Size(x) budget = Cast<to = 1>(size)",
        limit='""',
        start="yes",
        **{"yes": True, "w": normal(32, 32) / 16, "none": np.float32(0), "one": np.float32(8)},
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("model", [recurrence(), early_exit()], ids=["counted", "early exit"])
def test_same_results_and_no_growth(model, tmp_path):
    result = onnxloop.compile(model, tmp_path / "out.onnx", check=False)
    assert not {"Loop", "Scan"} & set(operators(result.model))
    feeds = [{"x": normal(steps, 32), "h0": normal(32, seed=steps)} for steps in (1, 2, 7, 40, 90)]
    expected = [session(result.model, result.library_path).run(None, feed) for feed in feeds]
    assert_close(expected[2], session(model).run(None, feeds[2]))
    shared = session(result.model, result.library_path, threads=2)

    def serve(first):
        turns = ((first + run) % len(feeds) for run in range(RUNS // THREADS))
        return all(all(map(np.array_equal, shared.run(None, feeds[turn]), expected[turn])) for turn in turns)

    with ThreadPoolExecutor(THREADS) as pool:
        sizes = []
        for _ in range(3):  # the arenas fill when the threads first overlap at their largest; a leak never stops
            assert all(pool.map(serve, range(THREADS)))
            sizes.append(resident_bytes())
    assert min(np.diff(sizes)) < MOST_GROWTH
