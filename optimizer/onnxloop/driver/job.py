"""The steps that the verbs share: read a model, rewrite it under the check, judge the result and write it."""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from onnx import ModelProto

from onnxloop.driver.advice import advise
from onnxloop.driver.bisection import Attempt, Build, Rewriter
from onnxloop.driver.building import Goal, Workshop
from onnxloop.driver.gates import Limits, failure_of
from onnxloop.driver.profiling import Forecast, measured
from onnxloop.driver.shapes import read_shapes
from onnxloop.driver.specialize import specialize
from onnxloop.errors import OnnxloopError, RejectedError, one_line
from onnxloop.io import external
from onnxloop.io.damage import require_valid
from onnxloop.io.files import FilePath, Source, library_path, read_model, require_writable, write_model, write_texts
from onnxloop.io.heap import release_memory
from onnxloop.io.serializing import is_within_protobuf_limit, sha256_of
from onnxloop.options import bytes_of, require_keywords, require_known, split_names
from onnxloop.passes import pipeline
from onnxloop.passes.journal import DEVICES, KERNELS, MEMORY_BUDGET, ONE_KERNEL, Settings
from onnxloop.passes.prepare import KERNEL_DOMAIN
from onnxloop.passes.versions.multiversion import MULTIVERSION
from onnxloop.provider.placement import place
from onnxloop.record import Device, Memory, Result, Status, Summary
from onnxloop.report.loops import loops_of
from onnxloop.runtime.session import Feed
from onnxloop.verify.check import Checker
from onnxloop.verify.inputs import read_sample
from onnxloop.verify.runner import RunError

Model = FilePath | ModelProto

SUMMARY_TIMING_SECONDS, GATED_TIMING_SECONDS = 0.15, 1.0
_UNRECORDED = ("progress", "memory", "profile")


def pass_summaries(portable: bool) -> dict[str, str]:
    summaries = {rewrite.name: rewrite.summary for rewrite in pipeline.all_passes()}
    summaries[MULTIVERSION] = "Add a version for the usual inputs, behind a test."
    return summaries if portable else summaries | {KERNELS: "Compile loops and fused operators to C (compile only)."}


class Job:
    """One verb on one model. A bad option is refused here, before any work."""

    def __init__(self, command: str, options: Mapping[str, Any], output: FilePath | None = None) -> None:
        require_keywords(command, options)
        self._command, self._started = command, time.perf_counter()
        self._options = {name: value for name, value in options.items() if value is not None}
        if "shape" in self._options:
            self._options["shape"] = read_shapes(self._options["shape"])
        self._output = None if output is None else Path(output)
        self._page = Path(self._options["html"]) if "html" in self._options else None
        self._settings, self._limits = _settings(self._options), Limits.of(self._options)
        self._sources: list[Source] = []
        self._converted_sha256: str | None = None
        self._library_unchecked = False
        self.progress = self._options.get("progress", lambda stage: None)
        self.pins = self._options.get("set", {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """All code takes a model to be valid. So an exception is a fault of ours only if the model is."""
        if isinstance(error, Exception) and not isinstance(error, OnnxloopError):
            for source in self._sources:
                require_valid(source.model)
            if isinstance(error, MemoryError):
                raise OnnxloopError(f"there is not enough memory for this model. {one_line(error)}".strip()) from error

    def read(self, model: Model, pinned: bool = True) -> ModelProto:
        """The first model that is read is the subject, and the last is the original."""
        outputs = split_names(self._options.get("outputs", ()))
        source = read_model(model, outputs, self._options.get("signature"), self.pins, self._options.get("shape"))
        self._require_writable(source)  # before the work, not after it
        if not self._sources and source.converted and is_within_protobuf_limit(source.model):
            # Only a converter knows which files it read.
            self._converted_sha256 = sha256_of(source.model)
        self._sources.append(source)
        pins = {name: value for name, value in self.pins.items() if pinned and name not in source.consumed}
        narrowed = specialize(source.model, outputs, pins, self._options.get("shape"))
        self._sources[-1] = source = replace(source, model=narrowed)
        if external.is_large(narrowed):
            release_memory()
        return narrowed

    def _require_writable(self, source: Source) -> None:
        inputs = replace(source, data_files=source.data_files.union(self._named("sample")))
        if self._output:
            require_writable(self._output, inputs)
        if self._page:
            require_writable(self._page, replace(inputs, converted=False))  # an earlier report may lie beside it
        if self._output and self._page and self._output.resolve() == self._page.resolve():
            raise OnnxloopError(f"--html: {self._page} is also the output")

    @cached_property
    def sample(self) -> Feed:
        return read_sample(self._options.get("sample"), self._sources[-1].model.graph, self.pins)

    def rewrite(
        self, model: ModelProto, portable: bool = False, timed: bool = False, device: str = ""
    ) -> tuple[Result, Build]:
        settings = replace(self._settings, device=device or self._settings.device)
        # A time on the CPU would say nothing about a result for CUDA.
        profiles = timed and settings.device == "cpu" and bool(self._page or self._options.get("profile"))
        workshop = Workshop("portable" if portable else "library", self._options, self.progress, profiles)
        rewriter = Rewriter(model, workshop.build, list(pass_summaries(portable)), self.progress)
        if not self._options.get("check", True):
            attempt = rewriter.unchecked(settings)
            return self._result(model, attempt, workshop, settings), attempt.build
        with Checker(model, self.sample, profiles=profiles) as checker:
            attempt, left_out = rewriter.checked(settings, checker)
            result = replace(self._result(model, attempt, workshop, settings), left_out=left_out)
            runs_here = attempt.build.runs_here and settings.device == "cpu"
            if timed and attempt.program and runs_here:
                self.progress("Timing")
                seconds = SUMMARY_TIMING_SECONDS if self._limits.speedup is None else GATED_TIMING_SECONDS
                with suppress(RunError):  # a model that cannot run has no time; the check has said why
                    result.timing = checker.time(attempt.program, seconds)
                    result.profile = measured(checker, attempt, result.timing, with_original=bool(self._page))
        self._library_unchecked = timed and bool(attempt.build.library) and not runs_here
        return result, attempt.build

    def inspect(self, model: ModelProto) -> Result:
        """Nothing is checked, and no library is built."""
        portable, on_cpu = self._options.get("portable", False), self._settings.device == "cpu"
        goal: Goal = "portable" if portable else "schedule" if self._predicts_memory or not on_cpu else "outline"
        workshop = Workshop(goal, self._options, self.progress, surveys=on_cpu)
        with ExitStack() as cleanup:
            forecast = None
            if on_cpu:
                checker = cleanup.enter_context(Checker(model, self.sample, only_times=True))
                self.progress("Finding inputs")
                forecast = Forecast(checker)
            attempt = Rewriter(model, workshop.build, [], self.progress).unchecked(self._settings)
            if forecast:
                self.progress("Profiling")
                forecast.start(attempt)
            result = replace(self._result(model, attempt, workshop, self._settings), check=None)
            result.loops, result.remaining_loops = loops_of(model), loops_of(result.model)
            result.profile = forecast.result(attempt) if forecast else None
        if not on_cpu:
            result.placement, result.remaining_placement = place(model), place(result.model, KERNEL_DOMAIN)
        result.source = self._sources[0].path
        result.advice = advise(result, model, forecast.probe if forecast else None, self._options)
        return result

    def _result(self, model: ModelProto, attempt: Attempt, workshop: Workshop, settings: Settings) -> Result:
        build = attempt.build
        result = Result(self._command, build.model, Summary.of(build.model), Summary.of(model), build.library)
        result.device, result.check = Device(settings.device), attempt.check
        result.rewrites, result.histories = list(attempt.journal.entries), workshop.histories(attempt.journal)
        return result

    @property
    def _predicts_memory(self) -> bool:
        return bool(self._page or self._options.get("memory") or self._limits.memory is not None)

    def deliver(self, result: Result, build: Build | None = None) -> Result:
        """A rejected result gets its report and no other file. `build` has what goes beside the model."""
        result.source, result.converted_sha256 = self._sources[0].path, self._converted_sha256
        result.read = self._files_read()
        result.options = {name: value for name, value in self._options.items() if name not in _UNRECORDED}
        if self._predicts_memory:
            result.memory = self._predict(result)
        result.gates = self._limits.judge(result, self._library_unchecked)
        result.status, result.error = failure_of(result)
        if result.status == Status.OK:
            self._write(result, build)
        if self._page:
            from onnxloop.report.page import render

            write_texts({self._page.name: render(as_shown(result))}, self._page.parent)
            result.written.append(self._page)
        result.seconds = time.perf_counter() - self._started
        if result.status != Status.OK and (self._output or result.gates):
            error = RejectedError(result.error)
            error.result = result
            raise error
        return result

    def _predict(self, result: Result) -> Memory:
        from onnxloop.report.footprint import footprint

        if result.device and result.device.name != "cpu":
            return Memory(reason="only memory on the CPU is predicted")
        shapes = {name: value.shape for name, value in self.sample.items() if isinstance(value, np.ndarray)}
        self.progress("Predicting memory")
        try:
            before = footprint(self._sources[-1].model, shapes) if result.before else None
            return Memory(before, footprint(result.model, shapes))
        except Exception as error:  # a checked model is not given up for the sake of a report
            return Memory(reason=f"the prediction raised {type(error).__name__}: {one_line(error)}")

    def _write(self, result: Result, build: Build | None) -> None:
        if build and "emit_source" in self._options:
            folder = Path(self._options["emit_source"])
            write_texts(build.sources, folder)
            result.written += [folder / name for name in build.sources]
        if self._output:
            beside = {library_path(self._output, build.suffix): build.library} if build else {}
            result.written[:0] = write_model(result.model, self._output, self._sources[0], beside)
            result.output, result.library_path = self._output, next(filter(beside.get, beside), None)
        elif self._command not in ("inspect", "run"):  # the caller is going to use the model
            result.model = external.in_memory(result.model)

    def _files_read(self) -> list[Path]:
        paths = [
            path
            for source in self._sources
            for path in (source.path, *sorted(source.data_files | source.files))
            if path
        ]
        return paths + self._named("library", "sample")

    def _named(self, *options: str) -> list[Path]:
        return [Path(path) for path in map(self._options.get, options) if isinstance(path, str | os.PathLike)]


def as_shown(result: Result) -> Result:
    """People copy the library's path from a report, and the system would look for a bare name on its own path."""
    library = result.library_path
    return replace(result, library_path=library.absolute()) if library and len(library.parts) == 1 else result


def _settings(options: Mapping[str, Any]) -> Settings:
    device, skip = options.get("device", "cpu"), split_names(options.get("skip", ()))
    require_known("--device", [device], DEVICES)
    if others := [
        name for name in skip if name not in pass_summaries(portable=True) and not ONE_KERNEL.fullmatch(name)
    ]:
        require_known("--skip", others, pass_summaries(portable=False))
    if "target" in options:
        from onnxloop.kernels.build.targets import TARGETS

        require_known("--target", [options["target"]], TARGETS)
    budget = bytes_of(options.get("memory_budget", MEMORY_BUDGET), "--memory-budget")
    unroll, small = options.get("unroll", False), options.get("small", False)
    return Settings(frozenset(skip), unroll, small, device, memory_budget=budget)
