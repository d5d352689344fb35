"""Where `prepare` and `run` run a model: under the CUDA provider, on the GPU without it, or on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from onnxloop.driver.bisection import Build
from onnxloop.errors import OnnxloopError
from onnxloop.options import require_known
from onnxloop.passes.journal import DEVICES
from onnxloop.record import Device, Result
from onnxloop.runtime.devices import BY_COPY, can_copy, kernel_obstacle, require_card, require_cuda
from onnxloop.verify.check import Checker
from onnxloop.verify.runner import RunError

T = TypeVar("T")

RACE_SECONDS = 0.2
LEAST_GAIN = 1.1  # a tie goes to the CPU


@dataclass(frozen=True)
class Choice:
    result: Result
    build: Build
    device: Device
    by_copy: bool = False

    @property
    def opened_on(self) -> str:
        return BY_COPY if self.by_copy else self.device.name


def on_best_device(
    name: str | None,
    build_for: Callable[[str], tuple[Result, Build]],
    checker_on: Callable[[str], Checker],
    work: Callable[[Choice], T],
) -> T:
    """Only the default falls back to the CPU, and it records why."""
    if name is not None:
        require_known("--device", [name], DEVICES)
    if name == "cpu":
        return work(Choice(*build_for("cpu"), Device("cpu")))
    on_cpu = None
    try:
        on_gpu = _on_gpu(build_for)
        if on_gpu.by_copy and not name:
            on_cpu = build_for("cpu")
            with checker_on(BY_COPY) as checker:
                on_gpu = _if_faster(on_gpu, on_cpu[1], checker)
        return work(on_gpu)
    except OnnxloopError as error:
        if name:
            raise
        reason = str(error)
    return work(Choice(*on_cpu or build_for("cpu"), Device("cpu", reason)))


def _on_gpu(build_for: Callable[[str], tuple[Result, Build]]) -> Choice:
    try:
        require_cuda()
    except OnnxloopError as missing:
        require_card()
        result, build = build_for("cuda")
        if not can_copy(build.library):
            raise OnnxloopError(f"{missing}; without the provider only CUDA kernels run, and there are none") from None
        return Choice(result, build, Device("cuda", "kernels only, without the CUDA provider"), by_copy=True)
    result, build = build_for("cuda")
    obstacle = kernel_obstacle() if build.library else ""
    return Choice(result, build, Device("cuda", obstacle and f"{obstacle}, and run on the CPU"))


def _if_faster(choice: Choice, rival: Build, checker: Checker) -> Choice:
    """The copies, and the operators that stay on the CPU between kernels, can cost more than the GPU gains."""
    gpu, cpu = (checker.stage(build.model, build.library, build.suffix) for build in (choice.build, rival))
    if (check := checker.compare(gpu)).status == "differs":
        raise OnnxloopError(f"The CUDA kernels differ from the original: {check.reason}")
    try:
        ours, theirs = (
            checker.time(program, RACE_SECONDS, against_original=False) for program in (gpu, replace(cpu, device="cpu"))
        )
    except RunError as error:
        raise OnnxloopError(f"Without the CUDA provider the GPU must prove faster, but: {error}") from error
    if ours.after_ms * LEAST_GAIN > theirs.after_ms:
        times = f"{ours.after_ms:.3f} ms against {theirs.after_ms:.3f} ms on {ours.inputs}"
        raise OnnxloopError(f"Without the CUDA provider the GPU is no faster: {times}")
    return replace(choice, result=replace(choice.result, check=choice.result.check and check))
