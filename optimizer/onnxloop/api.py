"""The commands as Python functions. Each takes a path or a ModelProto, and writes files only if given `output`."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path

from onnx import ModelProto

from onnxloop.errors import OnnxloopError
from onnxloop.files import FilePath, Source, library_path, read_model, require_writable, write_model, write_texts
from onnxloop.journal import DEVICES, Journal, Settings
from onnxloop.passes import census, pipeline
from onnxloop.protos import names_of
from onnxloop.record import Result, Summary
from onnxloop.rewriting import Build, Builder, Progress, Rewriter
from onnxloop.runtime.check import Checker
from onnxloop.runtime.inputs import Sample, read_sample
from onnxloop.runtime.runner import RunError
from onnxloop.specialize import Pins, Shapes, specialize
from onnxloop.wrapping import wrap_model

Model = FilePath | ModelProto
Names = str | Collection[str]  # a string is split at commas, as on the command line

SUMMARY_TIMING_SECONDS, RUN_TIMING_SECONDS = 0.15, 1.0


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
    return _deliver(replace(result, check=None, loops=loops, remaining_loops=remaining), source, None)


def run(
    model: Model,
    *,
    library: FilePath | None = None,
    against: Model | None = None,
    outputs: Names = (),
    set: Pins | None = None,
    shape: Shapes | None = None,
    sample: Sample | None = None,
    threads: int = 1,
    progress: Progress = _quiet,
) -> Result:
    """Time a model on the CPU, and compare it with the model `against`. Only the `library` named here is loaded."""
    kernels = None if library is None else Path(library)
    if kernels and not kernels.is_file():
        raise OnnxloopError(f"--library: {kernels} does not exist")
    if threads < 1:
        raise OnnxloopError("--threads must be at least 1")
    source = _read(model, None, outputs, {}, shape)
    other = source if against is None else _read(against, None, outputs, {}, shape)
    subject, reference = _pin_both(source.model, other.model, set or {})
    result = Result("run", subject, Summary.of(subject), None if against is None else Summary.of(reference))
    feed = read_sample(sample, reference.graph, set or {})
    with Checker(reference, feed, kernels if against is None else None, threads) as checker:
        progress("Running")
        program = replace(checker.stage(subject), library=kernels)
        if against is not None:
            result.check = checker.compare(program)
        try:
            result.timing = checker.time(program, RUN_TIMING_SECONDS, against_original=against is not None)
        except RunError as error:
            if not (result.check and result.check.status == "differs"):
                raise OnnxloopError(str(error)) from error
    return _deliver(result, source, None)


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
    return Build(compiled.model, compiled.library, compiled.suffix, compiled.sources, compiled.runs_here)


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
            if attempt.program and attempt.build.runs_here:
                progress("Timing")
                with suppress(RunError):  # a model that cannot run has no time; the check has said why
                    timing = checker.time(attempt.program, SUMMARY_TIMING_SECONDS)
    else:
        attempt, left_out = rewriter.unchecked(settings), []
    build = attempt.build
    result = Result(command, build.model, Summary.of(build.model), Summary.of(model), build.library)
    rewrites = list(attempt.journal.entries)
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
