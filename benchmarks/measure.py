"""What the benchmarks share: one core, our two modes, and timing that first checks the results."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

import onnxloop
from onnxloop.errors import one_line
from onnxloop.runtime.session import Feed, Program, open_session, race
from onnxloop.verify.compare import distance

Run = Callable[[], Any]
Outcome = float | str  # milliseconds, or why there are none

ORIGINAL, OPTIMIZE, COMPILE = "original", "optimize", "compile"
SLOW_MS = 5000  # a run this long is timed once; in a shorter one, a new session's costs would show
SECONDS_EACH = 0.15


def use_one_core() -> None:
    """JAX and OpenVINO size their thread pools from the cores that they may use."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def our_programs(model: Path, scratch: Path, sample: Feed | None = None) -> dict[str, Program]:
    """The original and both of our modes, made as a user would make them: with the check on."""
    programs = {ORIGINAL: Program(model)}
    for name, verb in ((OPTIMIZE, onnxloop.optimize), (COMPILE, onnxloop.compile)):
        result = verb(model, scratch / f"{name}.onnx", sample=sample)
        programs[name] = Program(scratch / f"{name}.onnx", result.library_path)
    return programs


def runs_of(programs: Mapping[str, Program], feed: Feed) -> dict[str, Run]:
    return {name: partial(open_session(program).run, None, feed) for name, program in programs.items()}


def contest(runs: Mapping[str, Run]) -> dict[str, Outcome]:
    """Best times, taken in alternation, of the runs whose results are those of the first."""
    outcomes: dict[str, Outcome] = {}
    expected: list[np.ndarray] = []
    for name, run in runs.items():
        try:
            start = time.perf_counter()
            outputs = run()
            outcomes[name] = (time.perf_counter() - start) * 1e3
        except Exception as error:
            if not expected:
                raise
            outcomes[name] = f"fails: {one_line(error, 120)}"
            continue
        arrays = [np.array(output, np.int64 if output.dtype.kind == "i" else None) for output in outputs]
        expected = expected or arrays
        if distance(arrays, expected) > 1:
            outcomes[name] = "wrong"
    quick = [name for name, outcome in outcomes.items() if isinstance(outcome, float) and outcome < SLOW_MS]
    if quick:
        first_round = sum(float(outcomes[name]) for name in quick) / 1e3
        seconds = max(SECONDS_EACH * len(quick), 2 * first_round)
        outcomes |= zip(quick, race([runs[name] for name in quick], seconds, rounds=5, fewest=2), strict=True)
    return outcomes


def speedup(outcomes: Mapping[str, Outcome], name: str) -> float | None:
    before, after = outcomes.get(ORIGINAL), outcomes.get(name)
    return before / after if isinstance(before, float) and isinstance(after, float) else None


def cell(outcomes: Mapping[str, Outcome], name: str) -> str:
    if name == ORIGINAL:
        return f"{outcomes[name]:,.3f} ms"
    ratio = speedup(outcomes, name)
    return ratio_text(ratio) if ratio else str(outcomes.get(name, "-")).partition(":")[0]


def ratio_text(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 100 else f"{ratio:.1f}x" if ratio >= 10 else f"{ratio:.2f}x"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def our_table(outcomes: Mapping[str, Mapping[str, Outcome]]) -> str:
    names = [ORIGINAL, OPTIMIZE, COMPILE]
    rows = [[label, *(cell(times, name) for name in names)] for label, times in outcomes.items()]
    return f"{machine()}\n\n{markdown(['', *names], rows)}"


def machine(*packages: str) -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.partition(": ")[2] for line in lines if line.startswith("model name"))
    versions = []
    for package in ("onnxruntime", "onnxruntime-gpu", *packages):
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    return f"{processor}, one thread; {', '.join(versions)}."
