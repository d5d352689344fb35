"""Compare models with an original, on inputs that the original accepts, and time them."""

import math
import shutil
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from onnx import ModelProto, NodeProto

from onnxloop.external import bytes_of
from onnxloop.files import SCRATCH, library_path, save_to_run, writing_to
from onnxloop.protos import names_of, nested_nodes, nodes_behind, stored_tensors
from onnxloop.record import Check, Timing
from onnxloop.runtime.compare import describe_difference, distance, nudge, strays
from onnxloop.runtime.inputs import describe
from onnxloop.runtime.probes import Probe, Search
from onnxloop.runtime.runner import CrashError, Limits, RunError, Runner
from onnxloop.runtime.session import Feed, Program
from onnxloop.runtime.worker import size_of

MOST_NODES_TO_OPTIMIZE = 10_000  # ONNX Runtime's optimizer takes 10 s on 50,000 nodes
NUDGES_IN_ULPS = (1, 1, 2, 4)
NOISE_FACTOR = 4  # a rewrite rounds differently at every step; a nudge only at the inputs
CHAOTIC_DISTANCE = 500  # in tolerances: for float32, a tenth of the largest value
CRASH_ROUNDS = 3
LONGEST_TIMED_SECONDS = 0.15
WORKING_BYTES, COPIES_OF_WEIGHTS, MOST_OUTPUT_BYTES = 4 << 30, 8, 256 << 20
SAMPLE_FACTOR = 4  # a sample is real input, which may be large for a reason
RANDOM_OPERATORS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


class Noise(NamedTuple):
    """How far one of the original's outputs moves when its inputs change in the last place, and how much of it."""

    distance: float = 0.0
    strays: float = 0.0

    def explains(self, apart: float, stray: float) -> bool:
        """Chaotic elements can land anywhere, so for those only their number says anything."""
        chaotic = self.distance >= CHAOTIC_DISTANCE and stray <= NOISE_FACTOR * self.strays < math.inf
        return chaotic or apart <= NOISE_FACTOR * self.distance


class Checker:
    """Holds the original, its probes and the child process that runs everything."""

    def __init__(
        self, original: ModelProto, sample: Feed, library: Path | None = None, threads: int = 1, device: str = "cpu"
    ) -> None:
        """Models run on `device`, except the reference: that is always the original on the CPU."""
        self._original, self._sample, self._threads, self._device = original, sample, threads, device
        with ExitStack() as cleanup:
            with writing_to(SCRATCH):
                self._scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="onnxloop-")))
            # A CUDA context reserves far more memory than it uses.
            self._runner = cleanup.enter_context(Runner(_limits(original, sample) if device == "cpu" else None))
            self.deployed = replace(self.stage(original), library=library)
            self._cleanup = cleanup.pop_all()
        self._reference = replace(self.deployed, optimized=False, device="cpu")
        self._unsafe: set[int] = set()  # the probes on which the original has crashed since they were found
        self.obstacle = ""  # why there are no probes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def stage(self, model: ModelProto, library: bytes | None = None, suffix: str = "") -> Program:
        """The model on disk, to be loaded as a user would load it."""
        with writing_to(self._scratch.parent):
            path = Path(tempfile.mkdtemp(dir=self._scratch)) / "model.onnx"
            data_folder, kernels = save_to_run(model, path), None
            if library:
                kernels = library_path(path, suffix)
                kernels.write_bytes(library)
        frugal = data_folder is not None  # ONNX Runtime's optimizer copies weights, too
        optimized = suits_optimizer(model) and not frugal
        return Program(path, kernels, optimized, self._threads, self._device, data_folder=data_folder, frugal=frugal)

    def discard(self, program: Program) -> None:
        for library in {None, program.library}:
            for optimized in (False, True):
                self._runner.unload(replace(program, library=library, optimized=optimized))
        shutil.rmtree(program.path.parent, ignore_errors=True)

    @cached_property
    def probes(self) -> list[Probe]:
        try:
            self._runner.load(self._reference)
        except RunError as error:
            self.obstacle = f"ONNX Runtime cannot load the model: {error}"
            return []
        try:
            return Search(self._original.graph, self._sample, self._runner, self._reference).probes()
        except RunError as error:
            self.obstacle = str(error)
            return []

    def compare(self, *programs: Program) -> Check:
        if not self.probes:
            return Check("not checked", self.obstacle)
        notes = [f"output {name!r} is random: its values were not compared" for name in self._random_outputs]
        for program in programs:
            for probe in self.probes:
                if difference := self._difference(program, probe, notes):
                    how = " with its library" if program.library else ""
                    return Check("differs", f"on {describe(probe.feed)}{how}, {difference}", len(self.probes))
        if not (compared := len(self.probes) - len(self._unsafe)):
            return Check("not checked", notes[-1])
        return Check("passed", "", compared, list(dict.fromkeys(notes)))

    def time(self, program: Program, seconds: float, against_original: bool = True) -> Timing:
        """Time on the sample, or else on the heaviest probe that is still quick. Raises RunError."""
        if not self.probes:
            raise RunError(self.obstacle)
        quick = [probe for probe in self.probes if probe.seconds < LONGEST_TIMED_SECONDS]
        probe = self.probes[0] if self._sample or not quick else max(quick, key=lambda probe: probe.seconds)
        programs = [self.deployed, program] if against_original else [program]
        times = self._runner.race(programs, probe.feed, seconds, seconds + _patience(probe))
        optimized = all(program.optimized for program in programs)
        return Timing(describe(probe.feed), self._threads, times[0] if against_original else None, times[-1], optimized)

    def _difference(self, program: Program, probe: Probe, notes: list[str]) -> str:
        difference = "" if id(probe) in self._unsafe else self._plain_difference(program, probe, notes)
        if id(probe) in self._unsafe:
            notes.append(f"on {describe(probe.feed)} the original can crash ONNX Runtime: nothing was compared")
            return ""
        if difference and program.optimized and self._plain_difference(self.deployed, probe, []):
            notes.append("ONNX Runtime's own optimizations break the original on some inputs; they were off for those")
            return self._plain_difference(replace(program, optimized=False), probe, notes)
        return difference

    def _plain_difference(self, program: Program, probe: Probe, notes: list[str]) -> str:
        try:
            outputs, _ = self._runner.run(program, probe.feed, _patience(probe))
        except RunError as error:
            if isinstance(error, CrashError):
                self._try_to_crash_original(probe)
            return f"it fails: {error}"
        if len(outputs) != len(probe.expected):
            return f"it has {len(outputs)} outputs instead of {len(probe.expected)}"
        noise: list[Noise] = []
        for index, name in enumerate(names_of(self._original.graph.output)):
            got, expected = outputs[index], probe.expected[index]
            if name in self._random_outputs:
                if _kind(got) == _kind(expected):
                    continue
            elif (apart := distance(got, expected)) <= 1:
                continue
            elif _kind(got) == _kind(expected):
                noise = noise or self._noise(probe)
                if noise[index].explains(apart, strays(got, expected)):
                    notes.append(f"output {name!r} is ill-conditioned: rounding its inputs moves the original as far")
                    continue
            return f"output {name!r} {describe_difference(got, expected)}"
        return ""

    def _try_to_crash_original(self, probe: Probe) -> None:
        """ONNX Runtime reads stale memory on some inputs, so whether it crashes depends on what it ran before."""
        for earlier in self.probes * CRASH_ROUNDS:
            with suppress(RunError):
                self._runner.run(self._reference, earlier.feed, _patience(earlier))
                try:
                    self._runner.run(self._reference, probe.feed, _patience(probe))
                except CrashError:
                    self._unsafe.add(id(probe))
                    return

    def _noise(self, probe: Probe) -> list[Noise]:
        noise, random = [Noise()] * len(probe.expected), np.random.default_rng(0)
        for ulps in NUDGES_IN_ULPS:
            feed = {name: nudge(value, ulps, random) for name, value in probe.feed.items()}
            with suppress(RunError):
                outputs, _ = self._runner.run(self._reference, feed, _patience(probe))
                noise = [
                    Noise(max(known.distance, distance(*pair)), max(known.strays, strays(*pair)))
                    for known, *pair in zip(noise, outputs, probe.expected, strict=True)
                ]
        return noise

    @cached_property
    def _random_outputs(self) -> list[str]:
        graph, functions = self._original.graph, self._original.functions
        drawing = set(RANDOM_OPERATORS)
        if any(_draws(node, drawing) for function in functions for node in nested_nodes(function.node)):
            drawing |= {function.name for function in functions}
        if not any(_draws(node, drawing) for node in nested_nodes(graph.node)):
            return []
        return [
            name
            for name in names_of(graph.output)
            if any(_draws(node, drawing) for node in nested_nodes(nodes_behind(graph, [name])))
        ]


def suits_optimizer(model: ModelProto) -> bool:
    return sum(1 for _ in nested_nodes(model.graph.node)) <= MOST_NODES_TO_OPTIMIZE


def _limits(model: ModelProto, sample: Feed) -> Limits:
    data = sum(map(bytes_of, stored_tensors(model))) + size_of(list(sample.values()))
    factor = SAMPLE_FACTOR if sample else 1
    return Limits(factor * WORKING_BYTES + COPIES_OF_WEIGHTS * data, factor * MOST_OUTPUT_BYTES)


def _draws(node: NodeProto, drawing: set[str]) -> bool:
    return node.op_type in drawing or (node.op_type == "Dropout" and len(node.input) > 2)  # it has a training mode


def _kind(value: Any) -> tuple[type, Any]:
    return type(value), getattr(value, "dtype", None)


def _patience(probe: Probe) -> float:
    return math.ceil(10 + 50 * probe.seconds)
