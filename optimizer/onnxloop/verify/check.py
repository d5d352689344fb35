"""Compare models with an original, on inputs that the original accepts, and time them."""

import math
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from onnx import ModelProto

from onnxloop.errors import OnnxloopError
from onnxloop.graph.protos import names_of
from onnxloop.io.external import is_large, weight_bytes
from onnxloop.io.files import SCRATCH, library_path, save_to_run, writing_to
from onnxloop.io.heap import release_memory
from onnxloop.record import Check, Timing
from onnxloop.runtime.profile import Trace
from onnxloop.runtime.session import Feed, Program, suits_optimizer
from onnxloop.verify.compare import Noise, describe_difference, describe_distance, distance, errors, has_values, nudge
from onnxloop.verify.inputs import describe
from onnxloop.verify.probes import Probe, Prober, Search
from onnxloop.verify.randomness import random_outputs
from onnxloop.verify.runner import CrashError, Limits, RunError
from onnxloop.verify.worker import InVariant, size_of

NUDGES_IN_ULPS = (1, 1, 2, 4)
CRASH_ROUNDS = 3
REDRAWS = 8
LONGEST_TIMED_SECONDS = 0.15
LEAST_SPEEDUP, CLEAR_SPEEDUP = 0.8, 0.95  # the second is enough after one race
LEAST_LOSS_MS = 0.03  # less is the fixed cost of a few nodes, and within what two sessions of one model differ by
RACE_SECONDS = (0.15, 0.15, 0.3, 0.3)
# A session's first run packs weights, and its second lays out its memory anew, which a heavy run hardly notices.
TIMED_RUNS, HEAVY_RUNS = 3, 2
PROFILE_SLOWDOWN, PROFILE_SECONDS = 1.5, 0.5  # a profiled run may take so many times a plain one, and so much more
WORKING_BYTES, COPIES_OF_WEIGHTS, MOST_OUTPUT_BYTES = 4 << 30, 8, 256 << 20
SAMPLE_FACTOR = 4  # a sample is real input, which may be large for a reason
RESULT_FACTOR = 2  # the original may have come close to the limit
_NO_MEMORY = re.compile("it fails: .*(alloc|memory|crashed)", re.IGNORECASE)  # a process may die of it


@dataclass
class Findings:
    """What a comparison has seen, short of a difference."""

    notes: dict[object, str] = field(default_factory=dict)  # by subject, so that each is given once
    worst: dict[str, float] = field(default_factory=dict)  # the distance of each ill-conditioned output
    has_values: bool = False


class Checker:
    """Holds the original, its probes and the child process that runs everything."""

    def __init__(
        self,
        original: ModelProto,
        sample: Feed,
        library: Path | None = None,
        threads: int = 1,
        device: str = "cpu",
        only_times: bool = False,
        profiles: bool = False,
    ) -> None:
        """Models run on `device`, except the reference: that is always the original on the CPU.

        One that `only_times` compares nothing. One that `profiles` keeps a trace of the first program of a comparison.
        """
        self._only_times, self._profiles = only_times, profiles
        self._original, self._sample, self._threads, self._device = original, sample, threads, device
        # A CUDA context reserves far more memory than it uses.
        self._limits = _limits(original, sample) if device == "cpu" else None
        with ExitStack() as cleanup:
            with writing_to(SCRATCH):
                self._scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="onnxloop-")))
            self._child = cleanup.enter_context(ExitStack())
            self._runner = self._child.enter_context(Prober(self._limits))
            self.deployed = replace(self.stage(original), library=library)
            self._cleanup = cleanup.pop_all()
        self._reference = self.deployed if only_times else replace(self.deployed, optimized=False, device="cpu")
        self.traces: dict[Program, Trace] = {}
        self._unsafe: set[Probe] = set()  # those on which the original has crashed since they were found
        self._noises: dict[Probe, list[Noise]] = {}
        self._timings: dict[Program, Timing] = {}
        self._alone: Program | None = None  # the one for which the child process was last replaced
        self.obstacle = ""  # why there are no probes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def stage(self, model: ModelProto, library: bytes | None = None, suffix: str = "") -> Program:
        """The model on disk, to be loaded as a user would load it."""
        with writing_to(self._scratch.parent):
            path = Path(tempfile.mkdtemp(dir=self._scratch)) / "model.onnx"
            data_folder, kernels = save_to_run(model, path, side_file=is_large(model)), None  # with fewer copies
            if library:
                kernels = library_path(path, suffix)
                kernels.write_bytes(library)
        if is_large(model):
            release_memory()
        frugal = data_folder is not None  # ONNX Runtime's optimizer copies weights, too
        optimized = suits_optimizer(model) and not frugal
        return Program(path, kernels, optimized, self._threads, self._device, data_folder=data_folder, frugal=frugal)

    def discard(self, program: Program) -> None:
        self._unload(program)
        shutil.rmtree(program.path.parent, ignore_errors=True)

    @cached_property
    def probes(self) -> list[Probe]:
        try:
            self._runner.load(self._reference)
        except RunError as error:
            self.obstacle = f"ONNX Runtime cannot load the model: {error}"
            if self._sample:
                raise OnnxloopError(f"--sample: {self.obstacle}") from error
            return []
        try:
            return Search(self._original, self._sample, self._runner, self._reference).probes(not self._only_times)
        except RunError as error:
            self.obstacle = str(error)
            return []

    def compare(self, *programs: Program, progress: Callable[[str], None] = lambda share: None) -> Check:
        """The first program stays loaded, to be timed. If there is room for only one, it therefore runs last."""
        if not self.probes:
            return Check("not checked", self.obstacle)
        findings, alone = Findings(), self._runner.loads_alone(programs[0])
        for number, program in enumerate(programs[::-1] if alone else programs, 1):
            progress(f"{number} of {len(programs)}")
            if self._profiles and program == programs[0]:
                with suppress(RunError):  # the comparison says why
                    self.traces[program] = self.start_profile(program)()
            difference = self._first_difference(program, findings)
            if self._was_crowded(program, difference):
                self._make_room(program)
                difference = self._first_difference(program, findings)
            if difference or program != programs[0]:
                self._unload(program)
            if difference:
                return Check("differs", difference, len(self.probes))
        notes = [*self._random_notes(), *findings.notes.values()]
        if not findings.has_values:
            cause = "; ".join(notes) or "the outputs are empty or NaN on every input that was found"
            return Check("not checked", f"no value was compared: {cause}")
        return Check("passed", "", len(self.probes) - len(self._unsafe), notes)

    @property
    def typical(self) -> Probe:
        """The sample, cut if it is heavy, or else the heaviest probe that is still quick. Raises RunError."""
        if not (usual := [probe for probe in self.probes if probe.usual]):
            raise RunError(self.obstacle)
        quick = [probe for probe in usual if probe.seconds < LONGEST_TIMED_SECONDS]
        return usual[0] if self._sample or not quick else max(quick, key=lambda probe: probe.seconds)

    def time(self, program: Program, seconds: float, against_original: bool = True) -> Timing:
        """A time that is asked for with more `seconds` than a race has is that of the whole sample. Raises RunError."""
        probe, brief = self.typical, seconds <= RACE_SECONDS[0]
        if against_original and brief and program in self._timings:
            return self._timings[program]  # what is shown is what was judged
        if self._sample and not brief:
            probe = self.probes[0]
        return self._race(program, probe, seconds, against_original)

    def start_profile(self, program: Program, timed: bool = False) -> Callable[[], Trace]:
        """The child works on the typical probe until the result is asked for. Both steps raise RunError."""
        probe = self.typical
        most_seconds = PROFILE_SLOWDOWN * probe.seconds + PROFILE_SECONDS
        result = self._runner.start_profile(program, probe.feed, most_seconds, RACE_SECONDS[0] * timed)
        return partial(result, probe.patience)

    def _race(self, program: Program, probe: Probe, seconds: float, against_original: bool = True) -> Timing:
        programs = [self.deployed, program] if against_original else [program]
        runs = TIMED_RUNS if probe.usual else HEAVY_RUNS
        times = self._runner.race(programs, probe.feed, seconds, seconds + 2 * probe.patience, runs)
        optimized = all(program.optimized for program in programs)
        return Timing(describe(probe.feed), self._threads, times[0] if against_original else None, times[-1], optimized)

    def slowdown(self, program: Program) -> str:
        """How much slower than the original the program is, if race after race fails to show otherwise.

        Noise only adds time, so each side keeps its best of all races.
        """
        before = after = math.inf
        for number, seconds in enumerate(RACE_SECONDS):
            if number > 1:  # a session can be unlucky in where its memory lies
                self._unload(program)
                self._unload(self.deployed)
            try:
                timing = self._race(program, self.typical, seconds)
            except RunError:
                return ""  # whether it runs is for the comparison to say
            before, after = min(before, timing.before_ms or before), min(after, timing.after_ms)
            self._timings[program] = Timing(timing.inputs, timing.threads, before, after, timing.runtime_optimizations)
            if before >= min((LEAST_SPEEDUP if number else CLEAR_SPEEDUP) * after, after - LEAST_LOSS_MS):
                return ""
        return f"on {timing.inputs}, the result ran at {before / after:.2f}x the speed of the original"

    def _unload(self, program: Program) -> None:
        for optimized in (False, True):
            self._runner.unload(replace(program, optimized=optimized))

    def _was_crowded(self, program: Program, difference: str) -> bool:
        """Other sessions count toward the limit on memory, so a result is only blamed in a process of its own."""
        return bool(self._limits and _NO_MEMORY.search(difference)) and program != self._alone

    def _make_room(self, program: Program) -> None:
        assert self._limits
        self._child.close()
        limits = self._limits._replace(memory=RESULT_FACTOR * self._limits.memory)
        self._runner, self._alone = self._child.enter_context(Prober(limits)), program

    def _random_notes(self) -> list[str]:
        notes = []
        for index, name in enumerate(names_of(self._original.graph.output)):
            if count := sum(index in probe.random for probe in self.probes):
                repeats = any(index not in probe.random and has_values(probe.expected[index]) for probe in self.probes)
                where = f" on {count} of the sets of inputs" if repeats else ""
                notes.append(f"output {name!r} is random: its values were not compared{where}")
        return notes

    def _first_difference(self, program: Program, findings: Findings) -> str:
        for probe in self.probes:
            if difference := self._difference(program, probe, findings):
                return f"on {describe(probe.feed)}{_manner(program)}, {difference}"
        return ""

    def _difference(self, program: Program, probe: Probe, findings: Findings) -> str:
        difference = "" if probe in self._unsafe else self._plain_difference(program, probe, findings)
        if probe in self._unsafe:
            note = f"on {describe(probe.feed)} the original can crash ONNX Runtime: nothing was compared"
            findings.notes[probe] = note
            return ""
        if not difference or self._was_crowded(program, difference):
            return difference
        if program.optimized and self._plain_difference(self.deployed, probe, Findings()):
            note = "ONNX Runtime's own optimizations break the original on some inputs; they were off for those"
            findings.notes[note] = note
            return self._plain_difference(replace(program, optimized=False), probe, findings)
        return difference

    def _plain_difference(self, program: Program, probe: Probe, findings: Findings) -> str:
        try:
            outputs, _ = self._runner.run(program, probe.feed, probe.patience)
        except RunError as error:
            if isinstance(error, CrashError):
                self._try_to_crash_original(probe)
            return f"it fails: {error}"
        if len(outputs) != len(probe.expected):
            return f"it has {len(outputs)} outputs instead of {len(probe.expected)}"
        for index, name in enumerate(names_of(self._original.graph.output)):
            got, expected = outputs[index], probe.expected[index]
            if index not in probe.random and distance(got, expected) <= 1:
                findings.has_values = findings.has_values or has_values(expected)
            elif _kind(got) != _kind(expected) or not (
                index in probe.random
                or self._is_chance(program, probe, index)
                or self._is_rounding(got, probe, index, findings)
            ):
                return f"output {name!r} {describe_difference(got, expected)}"
        return ""

    def _is_chance(self, program: Program, probe: Probe, index: int) -> bool:
        """A random output with few likely values can repeat by luck. Then another draw tells."""
        for _ in range(REDRAWS if index in self._random_outputs else 0):
            with suppress(RunError):
                ours, theirs = (self._runner.run(p, probe.feed, probe.patience)[0] for p in (program, self._reference))
                if distance(theirs[index], probe.expected[index]) > 0 or distance(ours[index], theirs[index]) <= 1:
                    return True
        return False

    def _is_rounding(self, got: Any, probe: Probe, index: int, findings: Findings) -> bool:
        name, expected, noise = (
            self._original.graph.output[index].name,
            probe.expected[index],
            self._noise(probe)[index],
        )
        if not noise.explains(apart := errors(got, expected)):
            return False
        findings.has_values |= not noise.chaotic
        if apart.max() > findings.worst.get(name, 0):
            findings.worst[name] = apart.max()
            findings.notes["rounding", name] = (
                f"output {name!r} is ill-conditioned: it is off by {describe_distance(apart.max(), expected)}, and"
                f" rounding its inputs moves the original by {describe_distance(noise.distance, expected)}"
            )
        return True

    def _try_to_crash_original(self, probe: Probe) -> None:
        """ONNX Runtime reads stale memory on some inputs, so whether it crashes depends on what it ran before."""
        for earlier in self.probes * CRASH_ROUNDS:
            with suppress(RunError):
                self._runner.run(self._reference, earlier.feed, earlier.patience)
                try:
                    self._runner.run(self._reference, probe.feed, probe.patience)
                except CrashError:
                    self._unsafe.add(probe)
                    return

    def _noise(self, probe: Probe) -> list[Noise]:
        if probe not in self._noises:
            runs, random = [], np.random.default_rng(0)
            for ulps in NUDGES_IN_ULPS:
                feed = {name: nudge(value, ulps, random) for name, value in probe.feed.items()}
                with suppress(RunError):
                    runs.append(self._runner.run(self._reference, feed, probe.patience)[0])
            self._noises[probe] = [
                Noise.of(nudged, first) for first, *nudged in zip(probe.expected, *runs, strict=True)
            ]
        return self._noises[probe]

    @cached_property
    def _random_outputs(self) -> frozenset[int]:
        return random_outputs(self._original)


def _limits(model: ModelProto, sample: Feed) -> Limits:
    data = weight_bytes(model) + size_of(list(sample.values()))
    factor = SAMPLE_FACTOR if sample else 1
    return Limits(factor * WORKING_BYTES + COPIES_OF_WEIGHTS * data, factor * MOST_OUTPUT_BYTES, is_large(model))


def _manner(program: Program) -> str:
    library = " with its library" if program.library else ""
    variant = f" in {program.variant}" if isinstance(program, InVariant) else ""
    return library + variant + (f" on {program.threads} threads" if program.threads > 1 else "")


def _kind(value: Any) -> tuple[type, Any]:
    return type(value), getattr(value, "dtype", None)
