"""What a call to a prepared model costs over a bare `session.run`, on a model of one Add.

python benchmarks/prepare.py [cpu|cuda]
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from measure import machine, markdown

import onnxloop
from onnxloop.runtime.session import Program, open_session, race

CALLS = 1000  # in a batch, so that its milliseconds are a call's microseconds
MODEL = """<ir_version: 8, opset_import: ["" : 17]>
    step (float[N] x, float[N] h) => (float[N] next) { next = Add(x, h) }"""


class Foreign:
    """A tensor that has only DLPack."""

    def __init__(self, array: np.ndarray) -> None:
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def batch(call: Callable[[], object]) -> None:
    for _ in range(CALLS):
        call()


def main(device: str = "cpu") -> None:
    x = np.zeros(16, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(MODEL), path := Path(folder, "step.onnx"))
        prepared = onnxloop.prepare(path, device=device, as_is=True, threads=1)
        session = open_session(Program(path, device=device))
    calls = {
        "`session.run`": partial(session.run, None, {"x": x, "h": x}),
        "prepared, NumPy": partial(prepared, {"x": x, "h": x}),
        "prepared, DLPack": partial(prepared, {"x": Foreign(x), "h": Foreign(x)}),
        "stream": partial(prepared.stream({"h": "next"}, {"h": x}), {"x": x}),
    }
    times = race([partial(batch, call) for call in calls.values()], seconds=4, rounds=10)
    rows = [[name, f"{time:.1f}", f"{time - times[0]:+.1f}"] for name, time in zip(calls, times, strict=True)]
    print(f"{machine()} Device: {device}.\n\n{markdown(['', 'microseconds', 'over `session.run`'], rows)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
