"""Rewrite a model under the check: a rewrite that raises, changes results or costs speed is found and left out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from onnx import ModelProto

from onnxloop.errors import OnnxloopError, one_line
from onnxloop.graph.symbolic import temporary_graphs
from onnxloop.io.damage import flaw_of, require_no_flaw
from onnxloop.io.external import is_large
from onnxloop.io.heap import release_memory
from onnxloop.io.limits import require_readable
from onnxloop.kernels.build.targets import host_target
from onnxloop.passes.journal import KERNELS, ONE_KERNEL, Journal, Settings
from onnxloop.passes.motion.strip_mining import BLOCKS
from onnxloop.record import Check, LeftOut
from onnxloop.report.survey import Survey
from onnxloop.runtime.session import Program
from onnxloop.verify.check import Checker
from onnxloop.verify.worker import InVariant

Progress = Callable[[str], None]

EVERY_REWRITE = "all"
_CHECKING = "Checking against the original"
MOST_SINGLE_KERNELS = 3  # each costs a search; after that many, all kernels are left out


@dataclass(frozen=True)
class Build:
    model: ModelProto
    library: bytes | None = None
    suffix: str = ""  # of the library, even when there is none
    sources: dict[str, str] = field(default_factory=dict)
    runs_here: bool = True
    capturable: bool = True  # no kernel waits for the device
    survey: Survey = field(default_factory=Survey)


Builder = Callable[[ModelProto, Settings, Journal], Build]


@dataclass(frozen=True)
class Attempt:
    build: Build
    journal: Journal
    check: Check
    program: Program | None = None  # the build, staged for timing
    slowdown: str = ""

    @property
    def differs(self) -> bool:
        return self.check.status == "differs"

    @property
    def fault(self) -> str:
        return self.check.reason if self.differs else self.slowdown


class Rewriter:
    def __init__(self, original: ModelProto, builder: Builder, names: Sequence[str], progress: Progress) -> None:
        self._original, self._builder, self._names, self._progress = original, builder, names, progress
        self._slowdowns: dict[object, str] = {}
        self._builds, self._searches = 0, False

    def unchecked(self, settings: Settings) -> Attempt:
        """Nothing is hidden: an exception in a pass reaches the caller."""
        journal = Journal()
        self._progress("Rewriting")
        try:
            build = self._build(settings, journal)
        except OnnxloopError:
            raise
        except Exception:
            require_no_flaw(self._original, strictly=True)
            raise
        return Attempt(build, journal, Check("not checked", "the check is switched off"))

    def checked(self, settings: Settings, checker: Checker) -> tuple[Attempt, list[LeftOut]]:
        left_out: list[LeftOut] = []
        slow: list[LeftOut] = []
        while (attempt := self._timed(_without(settings, left_out), checker)).fault:
            self._searches = True
            _discard(attempt, checker)
            fault = self._find_fault(attempt, _without(settings, left_out), checker)
            if fault is None:
                return self._unchanged(attempt, checker)
            left_out.append(fault)
            slow += [] if attempt.differs else [fault]
        # A rewrite can look slow only because the search had left out those that complete its work.
        for fault in slow[:-1]:
            others = [other for other in left_out if other is not fault]
            if (retry := self._timed(_without(settings, others), checker)).fault:
                _discard(retry, checker)
            else:
                _discard(attempt, checker)
                attempt, left_out = retry, others
        return attempt, left_out

    def _report(self, stage: str) -> None:
        self._progress(f"Looking for the rewrite at fault: build {self._builds}" if self._searches else stage)

    def _unchanged(self, failure: Attempt, checker: Checker) -> tuple[Attempt, list[LeftOut]]:
        """The outcome when no rewrite is at fault."""
        build = Build(self._original, suffix=failure.build.suffix)
        if failure.differs:
            check = Check("not checked", "the model is unchanged")
            return Attempt(build, Journal(), check), [LeftOut(EVERY_REWRITE, failure.fault)]
        check = checker.compare(checker.deployed)
        note = f"the model is unchanged, since no single rewrite explains that {failure.fault}"
        return Attempt(build, Journal(), replace(check, notes=[*check.notes, note]), checker.deployed), []

    def _find_fault(self, failure: Attempt, settings: Settings, checker: Checker) -> LeftOut | None:
        """The rewrite at fault, or the one kernel that is slow; None if the result is spoilt without any."""
        # In the order in which they fired, a rewrite comes after those that only prepared the ground for it.
        # One that raised may have recorded nothing, so the others follow.
        names = dict.fromkeys([*failure.journal.rewrites_done(), *self._names])
        suspects = [name for name in names if name in self._names and name not in settings.skip]
        fault, kernels = self._bisect(suspects, failure, settings, checker), failure.journal.kernels
        # A wrong kernel casts doubt on the others; a slow one does not.
        if fault and not failure.differs and len(kernels) > 1 and kernels[0].startswith(f"{fault.rewrite}:"):
            singles = sum(bool(ONE_KERNEL.fullmatch(name)) for name in settings.skip)
            return (singles < MOST_SINGLE_KERNELS and self._bisect(kernels, failure, settings, checker)) or fault
        return fault

    def _bisect(self, suspects: list[str], failure: Attempt, settings: Settings, checker: Checker) -> LeftOut | None:
        """The first suspect whose addition spoils the result. Kernels are the likeliest, so they are tried first."""
        judge = self._attempt if failure.differs else self._timed
        good, bad = -1, len(suspects)  # how many suspects may run
        guesses = [at + runs for at, name in enumerate(suspects) if name == KERNELS for runs in (0, 1)]
        while bad - good > 1:
            middle = next((guess for guess in guesses if good < guess < bad), (good + bad) // 2)
            attempt = judge(replace(settings, skip=settings.skip.union(suspects[middle:])), checker)
            _discard(attempt, checker)
            if attempt.fault and attempt.differs == failure.differs:
                bad, failure = middle, attempt
            else:
                good = middle
        return LeftOut(suspects[bad - 1], failure.fault) if bad else None

    def _timed(self, settings: Settings, checker: Checker) -> Attempt:
        attempt = self._attempt(settings, checker)
        # A time on this CPU would say nothing about a result for CUDA or for another platform.
        if attempt.differs or not (attempt.program and attempt.build.runs_here and settings.device == "cpu"):
            return attempt
        # Equal builds get one verdict, or noise would put the blame on a rewrite that did nothing.
        key = tuple(entry for entry in attempt.journal.entries if entry.done), attempt.build.library
        if key not in self._slowdowns:
            self._report("Timing")
            self._slowdowns[key] = checker.slowdown(attempt.program)
        return replace(attempt, slowdown=self._slowdowns[key])

    def _build(self, settings: Settings, journal: Journal) -> Build:
        with temporary_graphs():
            build = self._builder(self._original, settings, journal)
        require_readable(build.model)
        if is_large(build.model):  # the graphs of the passes are cyclic, and hold a copy of the weights
            release_memory()
        return build

    def _attempt(self, settings: Settings, checker: Checker) -> Attempt:
        """No probe is long enough to pass the memory budget, so a second build takes the blocks on all of them."""
        attempt = self._compared(settings, checker)
        if attempt.check.status != "passed" or BLOCKS not in attempt.journal.rewrites_done():
            return attempt
        stripped = self._compared(replace(settings, force_strips=True), checker)
        _discard(stripped, checker)
        if stripped.differs:
            return replace(attempt, check=replace(stripped.check, reason=f"in blocks, {stripped.check.reason}"))
        return attempt

    def _compared(self, settings: Settings, checker: Checker) -> Attempt:
        journal, self._builds = Journal(), self._builds + 1
        self._report("Rewriting")
        try:
            build = self._build(settings, journal)
        except OnnxloopError:
            raise
        except Exception as error:
            if not checker.probes:
                require_no_flaw(self._original, strictly=True)
            reason = f"it raised {type(error).__name__}: {one_line(error)}"
            return Attempt(Build(self._original), journal, Check("differs", reason))
        self._report(_CHECKING)
        if not checker.probes:
            require_no_flaw(self._original)
        if (flaw := flaw_of(build.model)) and not self._original_flaw:
            return Attempt(build, journal, Check("differs", f"the result is not valid ONNX: {flaw}"))
        program = checker.stage(build.model, build.library if build.runs_here else None, build.suffix)
        program, *others = _ways_to_run(program)
        check = checker.compare(program, *others, progress=lambda share: self._report(f"{_CHECKING}: {share}"))
        if build.library and not build.runs_here:
            check = replace(check, notes=[*check.notes, "the library is for another platform and was not run"])
        if settings.device == "cuda":
            unrun = "; the CUDA kernels were not run" if build.library else ""
            check = replace(check, notes=[*check.notes, f"the check ran on the CPU provider{unrun}"])
        return Attempt(build, journal, check, program)

    @cached_property
    def _original_flaw(self) -> str:
        return flaw_of(self._original)


def _ways_to_run(program: Program) -> list[Program]:
    """Without its library, and with it in each instruction set; on one thread and on two. The usual way is first."""
    ways = [program]
    if program.library and (target := host_target()):
        # One that this CPU lacks gives way to the next.
        ways = [InVariant(**vars(program), variant=variant.name) for variant in target.variants]
    threaded = [replace(way, threads=threads) for way in ways for threads in (1, 2)]
    return [*threaded, replace(program, library=None)] if program.library else threaded


def _without(settings: Settings, left_out: list[LeftOut]) -> Settings:
    return replace(settings, skip=settings.skip | {fault.rewrite for fault in left_out})


def _discard(attempt: Attempt, checker: Checker) -> None:
    if attempt.program:
        checker.discard(attempt.program)
