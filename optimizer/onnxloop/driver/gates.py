"""What a result must meet before it is written. What could not be measured does not pass."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from onnxloop.driver.bisection import EVERY_REWRITE
from onnxloop.errors import OnnxloopError, one_line
from onnxloop.options import bytes_of
from onnxloop.record import Gate, Memory, Result, Status


@dataclass(frozen=True)
class Limits:
    check: bool
    speedup: float | None
    memory: int | None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Limits":
        speedup, memory = options.get("min_speedup"), options.get("max_memory")
        if speedup is not None and not 0 < speedup < math.inf:
            raise OnnxloopError(f"--min-speedup: expected a number above 0, got {speedup}")
        size = None if memory is None else bytes_of(memory, "--max-memory")
        return cls(options.get("require_check", False), speedup, size)

    def judge(self, result: Result, library_unchecked: bool) -> list[Gate]:
        gates = [_check_gate(result, library_unchecked)] if self.check else []
        if self.speedup is not None:
            gates.append(_speed_gate(result, self.speedup))
        if self.memory is not None:
            gates.append(_memory_gate(result.memory or Memory(), self.memory))
        return gates


def failure_of(result: Result) -> tuple[Status, str]:
    """The status, and one line for its cause."""
    if result.check and result.check.status == "differs":
        return Status.CHECK_FAILED, f"the results differ {result.check.reason}"
    for fault in result.left_out:
        if fault.rewrite == EVERY_REWRITE:
            return Status.CHECK_FAILED, f"the check fails even with every rewrite left out: {fault.reason}"
    if missed := [f"--{gate.name}: {gate.detail}" for gate in result.gates if not gate.passed]:
        return Status.GATE_MISSED, f"missed {'; '.join(missed)}"
    return Status.OK, ""


def _check_gate(result: Result, library_unchecked: bool) -> Gate:
    check = result.check
    if check is None or check.status != "passed":
        return Gate("require-check", False, check.reason if check else "there is no model to compare with")
    if library_unchecked:
        return Gate("require-check", False, "the kernels for the target were not run here")
    return Gate("require-check", True, "the check passed")


def _speed_gate(result: Result, least: float) -> Gate:
    speedup = result.timing.speedup if result.timing else None
    if speedup is None:
        return Gate("min-speedup", False, "the two models were not timed", least)
    return Gate(
        "min-speedup", speedup >= least, f"{speedup:,.2f}x the speed, where {least:g}x is required", least, speedup
    )


def _memory_gate(memory: Memory, most: int) -> Gate:
    if (after := memory.after) is None:
        return Gate("max-memory", False, memory.reason, most)
    if after.assumed:
        return Gate("max-memory", False, f"give the sizes of {', '.join(after.assumed)} with --sample or --shape", most)
    if after.unknown:
        return Gate("max-memory", False, f"it cannot tell the size of {one_line(', '.join(after.unknown))}", most)
    detail = f"a peak of {decimal(after.peak_bytes)}, where {decimal(most)} is allowed"
    return Gate("max-memory", after.peak_bytes <= most, detail, most, after.peak_bytes)
