"""Opening and timing an ONNX Runtime session."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Feed = dict[str, Any]


@dataclass(frozen=True)
class Program:
    """A model file and the way to load it."""

    path: Path
    library: Path | None = None
    optimized: bool = True  # ONNX Runtime's own graph optimizations
    threads: int = 1


def open_session(program: Program) -> Any:
    import onnxruntime as ort  # only the child process pays for this import

    options = ort.SessionOptions()
    options.intra_op_num_threads = program.threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle sessions leave the cores alone
    if not program.optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if program.library:
        options.register_custom_ops_library(str(program.library.resolve()))
    return ort.InferenceSession(str(program.path), options, providers=["CPUExecutionProvider"])


def race(runs: Sequence[Callable[[], object]], seconds: float, rounds: int = 3) -> list[float]:
    """Each callable's best time in milliseconds. They take turns, so that a drifting machine slows all alike."""
    best = [float("inf")] * len(runs)
    end = time.perf_counter() + seconds
    for _ in range(rounds):
        for index, run in enumerate(runs):
            turn_end = time.perf_counter() + seconds / rounds / len(runs)
            while True:
                start = time.perf_counter()
                run()
                stop = time.perf_counter()
                best[index] = min(best[index], (stop - start) * 1e3)
                if stop > turn_end:
                    break
        if time.perf_counter() > end:
            break
    return best
