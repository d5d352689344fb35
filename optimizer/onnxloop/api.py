"""The commands as Python functions. Each takes a path or a ModelProto, and writes files only if given `output`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import TypeVar

from onnx import ModelProto

from onnxloop.errors import OnnxloopError
from onnxloop.files import (
    FilePath,
    Source,
    library_path,
    read_bytes,
    read_model,
    require_writable,
    write_model,
    write_texts,
)
from onnxloop.journal import DEVICES, Journal, Settings
from onnxloop.passes import census, pipeline
from onnxloop.passes.prepare import KERNEL_DOMAIN
from onnxloop.protos import names_of
from onnxloop.provider.placement import place, replayable
from onnxloop.record import Device, Result, Summary
from onnxloop.rewriting import Build, Builder, Progress, Rewriter
from onnxloop.runtime.check import Checker
from onnxloop.runtime.devices import require_cuda
from onnxloop.runtime.inputs import Sample, read_sample
from onnxloop.runtime.prepared import Package, Prepared
from onnxloop.runtime.runner import RunError
from onnxloop.specialize import Pins, Shapes, specialize
from onnxloop.wrapping import wrap_model

Model = FilePath | ModelProto
Names = str | Collection[str]  # a string is split at commas, as on the command line
T = TypeVar("T")

SUMMARY_TIMING_SECONDS, RUN_TIMING_SECONDS = 0.15, 1.0
TIMED = ("optimize", "compile")  # the commands whose summary has a time


def _quiet(_: str) -> None:
    """The default for `progress`."""


def convert(
    model: Model,
    output: FilePath | None = None,
    *,
    outputs: Names = (),
    set: Pins | None = None,
    shape: Shapes | None = None,
) -> Result:
    """Translate a model to ONNX, without rewriting it."""
    source = _read(model, output, outputs, set, shape)
    return _deliver(Result("convert", source.model, Summary.of(source.model)), source, output)


def optimize(
    model: Model,
    output: FilePath | None = None,
    *,
    outputs: Names = (),
    set: Pins | None = None,
    shape: Shapes | None = None,
    sample: Sample | None = None,
    check: bool = True,
    skip: Names = (),
    unroll: bool = False,
    small: bool = False,
    device: str = "cpu",
    progress: Progress = _quiet,
) -> Result:
    """Rewrite a model's loops with standard operators only."""
    settings = _settings(skip, unroll, small, device)
    source = _read(model, output, outputs, set, shape)
    result, _ = _rewrite("optimize", source.model, _build_portable, settings, check, sample, set, progress)
    return _deliver(result, source, output)


def compile(
    model: Model,
    output: FilePath | None = None,
    *,
    outputs: Names = (),
    set: Pins | None = None,
    shape: Shapes | None = None,
    sample: Sample | None = None,
    check: bool = True,
    skip: Names = (),
    unroll: bool = False,
    small: bool = False,
    device: str = "cpu",
    target: str | None = None,
    emit_source: FilePath | None = None,
    progress: Progress = _quiet,
) -> Result:
    """Optimize a model, and compile its loops into a custom-op library for ONNX Runtime."""
    settings = _settings(skip, unroll, small, device)
    if target is not None:
        from onnxloop.kernels.targets import TARGETS

        _require_known("--target", [target], TARGETS)
    source = _read(model, output, outputs, set, shape)
    builder = partial(_build_compiled, target=target)
    result, build = _rewrite("compile", source.model, builder, settings, check, sample, set, progress)
    if emit_source is not None:
        write_texts(build.sources, Path(emit_source))
    if output is None:
        return _deliver(result, source, None)
    library = library_path(Path(output), build.suffix)
    result.library_path = library if build.library else None
    return _deliver(result, source, output, {library: build.library})


def inspect(
    model: Model,
    *,
    outputs: Names = (),
    set: Pins | None = None,
    shape: Shapes | None = None,
    skip: Names = (),
    unroll: bool = False,
    small: bool = False,
    device: str = "cpu",
    portable: bool = False,
    progress: Progress = _quiet,
) -> Result:
    """Describe each loop, what `compile` (or with `portable`, `optimize`) does to it, and what prevents more."""
    settings = _settings(skip, unroll, small, device)
    source = _read(model, None, outputs, set, shape)
    builder = _build_portable if portable else _build_compiled
    result, _ = _rewrite("inspect", source.model, builder, settings, False, None, set, progress)
    loops, remaining = census.loops_of(source.model), census.loops_of(result.model)
    if device == "cuda":
        result.placement, result.remaining_placement = place(source.model), place(result.model, KERNEL_DOMAIN)
    return _deliver(replace(result, check=None, loops=loops, remaining_loops=remaining), source, None)


def prepare(
    model: Model,
    *,
    device: str | None = None,
    library: FilePath | None = None,
    as_is: bool = False,
    outputs: Names = (),
    set: Pins | None = None,
    shape: Shapes | None = None,
    sample: Sample | None = None,
    check: bool = True,
    threads: int = 0,
    progress: Progress = _quiet,
) -> Prepared:
    """Compile a model for `device`, by default CUDA if it works, and load it. With a `library`, it is not compiled."""
    kernels = _named_library(library)
    if threads < 0:
        raise OnnxloopError("threads must be at least 0")
    source = _read(model, None, outputs, set, shape)

    def prepare_on(device: Device) -> Prepared:
        if as_is or kernels:
            build = _as_built(source.model, kernels)
            result = Result("prepare", source.model, Summary.of(source.model))
        else:
            settings = Settings(device=device.name)
            result, build = _rewrite("prepare", source.model, _build_compiled, settings, check, sample, set, progress)
        package = Package.of(build.model, build.library, build.suffix)
        return Prepared(package, device, threads, _replays(build, device), result.check, result.left_out)

    return _on_device(device, prepare_on)


def run(
    model: Model,
    *,
    device: str | None = None,
    library: FilePath | None = None,
    as_is: bool = False,
    against: Model | None = None,
    outputs: Names = (),
    set: Pins | None = None,
    shape: Shapes | None = None,
    sample: Sample | None = None,
    threads: int = 1,
    progress: Progress = _quiet,
) -> Result:
    """Compile a model as `prepare` does, and compare its results and time with its own on that device.

    With `as_is`, `library` or `against` it is not compiled. It is then compared with `against`, if that is given.
    """
    kernels = _named_library(library)
    if threads < 1:
        raise OnnxloopError("--threads must be at least 1")
    source = _read(model, None, outputs, {}, shape)
    other = source if against is None else _read(against, None, outputs, {}, shape)
    subject, reference = _pin_both(source.model, other.model, set or {})
    feed = read_sample(sample, reference.graph, set or {})
    compiles = not (as_is or kernels or against is not None)
    compares = compiles or against is not None

    def run_on(device: Device) -> Result:
        result, build = Result("run", subject, Summary.of(subject)), _as_built(subject, kernels)
        if compiles:
            settings = Settings(device=device.name)
            result, build = _rewrite("run", subject, _build_compiled, settings, True, feed, None, progress)
        result = replace(result, before=Summary.of(reference) if compares else None, device=device)
        with Checker(reference, feed, None if compares else kernels, threads, device.name) as checker:
            progress("Running")
            program = replace(checker.stage(build.model, build.library, build.suffix), replay=_replays(build, device))
            if compares:
                result.check = checker.compare(program)
            try:
                result.timing = checker.time(program, RUN_TIMING_SECONDS, against_original=compares)
            except RunError as error:
                if not (result.check and result.check.status == "differs"):
                    raise OnnxloopError(str(error)) from error
        return result

    return _deliver(_on_device(device, run_on), source, None)


def wrap(
    model: Model,
    output: FilePath | None = None,
    *,
    slice: Names,
    state: Mapping[str, str] | None = None,
    outputs: Names = (),
    set: Pins | None = None,
    shape: Shapes | None = None,
) -> Result:
    """Turn a one-step model into a whole-sequence model. `state` maps an input to the output that feeds it."""
    source = _read(model, output, outputs, set, shape)
    wrapped = wrap_model(source.model, state or {}, _names(slice))
    return _deliver(Result("wrap", wrapped, Summary.of(wrapped), Summary.of(source.model)), source, output)


def list_passes() -> dict[str, str]:
    """The names that `skip` takes, in the order in which they run, each with a summary."""
    from onnxloop.kernels.compiler import REWRITE

    return _portable_passes() | {REWRITE: "Compile loops and fused operators to C (compile only)."}


def _portable_passes() -> dict[str, str]:
    return {rewrite.name: rewrite.summary for rewrite in pipeline.PASSES}


def _build_portable(model: ModelProto, settings: Settings, journal: Journal) -> Build:
    return Build(pipeline.optimize_model(model, settings, journal))


def _build_compiled(model: ModelProto, settings: Settings, journal: Journal, target: str | None = None) -> Build:
    from onnxloop.kernels import compiler  # `optimize` does not pay for this import

    compiled = compiler.compile_model(model, settings, journal, target)
    return Build(
        compiled.model, compiled.library, compiled.suffix, compiled.sources, compiled.runs_here, compiled.capturable
    )


def _named_library(library: FilePath | None) -> Path | None:
    """A library runs code, so only one that the user names is loaded."""
    if library is not None and not Path(library).is_file():
        raise OnnxloopError(f"--library: {library} does not exist")
    return None if library is None else Path(library)


def _as_built(model: ModelProto, library: Path | None) -> Build:
    if library is None:
        return Build(model, capturable=False)
    return Build(model, read_bytes(library), library.suffix, capturable=False)


def _replays(build: Build, device: Device) -> bool:
    return device.name == "cuda" and replayable(build.model, KERNEL_DOMAIN if build.capturable else None)


def _on_device(name: str | None, work: Callable[[Device], T]) -> T:
    """Only the default falls back to the CPU, and it records why."""
    if name is not None:
        _require_known("--device", [name], DEVICES)
    reason = ""
    if name != "cpu":
        try:
            require_cuda()
            return work(Device("cuda"))
        except OnnxloopError as error:
            if name:
                raise
            reason = str(error)
    return work(Device("cpu", reason))


def _rewrite(
    command: str,
    model: ModelProto,
    builder: Builder,
    settings: Settings,
    check: bool,
    sample: Sample | None,
    pins: Pins | None,
    progress: Progress,
) -> tuple[Result, Build]:
    names = _portable_passes() if builder is _build_portable else list_passes()
    rewriter, timing = Rewriter(model, builder, list(names), progress), None
    if check:
        with Checker(model, read_sample(sample, model.graph, pins or {})) as checker:
            attempt, left_out = rewriter.checked(settings, checker)
            # A time on the CPU would say nothing about a result for CUDA.
            if attempt.program and attempt.build.runs_here and settings.device == "cpu" and command in TIMED:
                progress("Timing")
                with suppress(RunError):  # a model that cannot run has no time; the check has said why
                    timing = checker.time(attempt.program, SUMMARY_TIMING_SECONDS)
    else:
        attempt, left_out = rewriter.unchecked(settings), []
    build = attempt.build
    result = Result(command, build.model, Summary.of(build.model), Summary.of(model), build.library)
    rewrites = list(attempt.journal.entries)
    result.device = Device(settings.device)
    return replace(result, check=attempt.check, timing=timing, left_out=left_out, rewrites=rewrites), build


def _read(model: Model, output: FilePath | None, outputs: Names, pins: Pins | None, shapes: Shapes | None) -> Source:
    source = read_model(model, _names(outputs))
    if output is not None:
        require_writable(Path(output), source)  # before the work, not after it
    return replace(source, model=specialize(source.model, _names(outputs), pins, shapes))


def _pin_both(subject: ModelProto, reference: ModelProto, pins: Pins) -> tuple[ModelProto, ModelProto]:
    """The subject may have been made with these pins, and so lack their inputs already."""
    remaining = {name: value for name, value in pins.items() if name in names_of(subject.graph.input)}
    return specialize(subject, pins=remaining), specialize(reference, pins=pins)


def _deliver(
    result: Result, source: Source, output: FilePath | None, beside: Mapping[Path, bytes | None] | None = None
) -> Result:
    if output is not None:
        write_model(result.model, Path(output), source, beside or {})
    return replace(result, source=source.path, output=None if output is None else Path(output))


def _settings(skip: Names, unroll: bool, small: bool, device: str) -> Settings:
    _require_known("--device", [device], DEVICES)
    if others := [name for name in _names(skip) if name not in _portable_passes()]:
        _require_known("--skip", others, list_passes())
    return Settings(frozenset(_names(skip)), unroll, small, device)


def _names(names: Names) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else list(names)


def _require_known(option: str, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            choices = get_close_matches(name, known) or known
            raise OnnxloopError(f"{option}: there is no {name!r}; try {', '.join(choices)}")
