"""Measure the memory that one run needs beyond its outputs, next to what `inspect` predicts. Linux only.

A workload is a folder with model.onnx and workload.json. Each FOLDER is one, or a folder of them. The exit status is 1
if `optimize` needs more than the budget beyond the original, or a prediction of over 10 MiB is off by more than 20%.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from folders import SIZES, workload_inputs
from measure import OPTIMIZE, ORIGINAL, markdown, our_programs

from onnxloop.passes.journal import MEMORY_BUDGET
from onnxloop.report.footprint import footprint
from onnxloop.runtime.session import Feed, Program, open_session
from onnxloop.verify.compare import distance

MIB = 2**20
NOTICEABLE = 10 * MIB
TOLERANCE = 0.2
STEPS = "T"  # the workloads' name for the number of steps


def resident(field: str) -> int:
    kilobytes = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert kilobytes
    return int(kilobytes[1]) * 1024


def first_run(program: Program, feed: Feed) -> tuple[int, list[np.ndarray]]:
    session = open_session(program)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    outputs = session.run(None, feed)
    return max(resident("VmHWM") - before - sum(output.nbytes for output in outputs), 0), outputs


def longer_inputs(folder: Path, size: str, times: int) -> Feed:
    specs = json.loads((folder / "workload.json").read_text())["inputs"]
    return {
        name: np.tile(x, [times if dim == STEPS else 1 for dim in specs[name]["shape"]])
        for name, x in workload_inputs(folder, size).items()
    }


def measure(folder: Path, feed: Feed) -> dict[str, tuple[int, int]]:
    """The measured and the predicted bytes of the original and of both modes, each in a process of its own."""
    figures, results = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, program in our_programs(folder / "model.onnx", Path(scratch)).items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                measured, results[name] = pool.submit(first_run, program, feed).result()
            if distance(results[name], results[ORIGINAL]) > 1:
                raise SystemExit(f"{folder.name}: {name} gives other results")
            predicted = footprint(onnx.load(program.path), {name: x.shape for name, x in feed.items()})
            figures[name] = measured, max(predicted.peak_bytes - predicted.output_bytes, 0)
    return figures


def misses(figures: dict[str, tuple[int, int]]) -> list[str]:
    found = [
        f"the prediction for {name} is off by {predicted / measured - 1:+.0%}"
        for name, (measured, predicted) in figures.items()
        if measured > NOTICEABLE and abs(predicted - measured) > TOLERANCE * measured
    ]
    return found + ["optimize passes the budget"] * (figures[OPTIMIZE][0] > figures[ORIGINAL][0] + MEMORY_BUDGET)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", metavar="FOLDER", nargs="+", type=Path)
    parser.add_argument("--size", choices=SIZES, default="large")
    parser.add_argument("--times", type=int, default=1, help="multiply the number of steps by this")
    args = parser.parse_args()
    rows, missed, names = [], [], []
    for folder in [path.parent for root in args.folders for path in sorted(root.rglob("workload.json"))]:
        figures = measure(folder, longer_inputs(folder, args.size, args.times))
        names = list(figures)
        rows.append([folder.name, *(f"{real / MIB:.1f} ({guess / MIB:.1f})" for real, guess in figures.values())])
        missed += [f"{folder.name}: {miss}" for miss in misses(figures)]
    print("\n".join(["MiB beyond the outputs: measured (predicted).\n", markdown(["", *names], rows), "", *missed]))
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
