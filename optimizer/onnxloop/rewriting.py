"""Rewrite a model under the check: a rewrite that raises or changes results is found and left out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx
from onnx import ModelProto

from onnxloop.errors import OnnxloopError, one_line
from onnxloop.journal import Journal, Settings
from onnxloop.limits import require_readable
from onnxloop.passes.blocks import BLOCKS
from onnxloop.protos import fits_one_file
from onnxloop.record import Check, LeftOut
from onnxloop.runtime.check import Checker
from onnxloop.runtime.session import Program

Progress = Callable[[str], None]

EVERY_REWRITE = "all"


@dataclass(frozen=True)
class Build:
    model: ModelProto
    library: bytes | None = None
    suffix: str = ""  # of the library, even when there is none
    sources: dict[str, str] = field(default_factory=dict)
    runs_here: bool = True
    capturable: bool = True  # no kernel waits for the device


Builder = Callable[[ModelProto, Settings, Journal], Build]


@dataclass(frozen=True)
class Attempt:
    build: Build
    journal: Journal
    check: Check
    program: Program | None = None  # the build, staged for timing

    @property
    def failed(self) -> bool:
        return self.check.status == "differs"


class Rewriter:
    def __init__(self, original: ModelProto, builder: Builder, names: Sequence[str], progress: Progress) -> None:
        self._original, self._builder, self._names, self._progress = original, builder, names, progress

    def unchecked(self, settings: Settings) -> Attempt:
        """Nothing is hidden: an exception in a pass reaches the caller."""
        journal = Journal()
        self._progress("Rewriting")
        try:
            build = self._build(settings, journal)
        except OnnxloopError:
            raise
        except Exception:
            self._require_valid_original(strictly=True)
            raise
        return Attempt(build, journal, Check("not checked", "the check is switched off"))

    def checked(self, settings: Settings, checker: Checker) -> tuple[Attempt, list[LeftOut]]:
        left_out: list[LeftOut] = []
        self._progress("Rewriting")
        while (attempt := self._attempt(settings, checker)).failed:
            self._progress("Looking for the rewrite at fault")
            fault = self._find_fault(attempt, settings, checker)
            if fault is None:
                unchanged = Build(self._original, suffix=attempt.build.suffix)
                check = Check("not checked", "the model is unchanged")
                return Attempt(unchanged, Journal(), check), [LeftOut(EVERY_REWRITE, attempt.check.reason)]
            left_out.append(fault)
            settings = replace(settings, skip=settings.skip | {fault.rewrite})
        return attempt, left_out

    def _find_fault(self, failure: Attempt, settings: Settings, checker: Checker) -> LeftOut | None:
        """Bisect for the first rewrite whose addition breaks the result; None if it is broken without any."""
        # In the order in which they fired, a rewrite comes after those that only prepared the ground for it.
        # One that raised may have recorded nothing, so the others follow.
        names = dict.fromkeys([*failure.journal.rewrites_done(), *self._names])
        suspects = [name for name in names if name in self._names and name not in settings.skip]
        good, bad = -1, len(suspects)  # how many suspects may run
        while bad - good > 1:
            middle = (good + bad) // 2
            attempt = self._attempt(replace(settings, skip=settings.skip.union(suspects[middle:])), checker)
            if attempt.program:
                checker.discard(attempt.program)
            if attempt.failed:
                bad, failure = middle, attempt
            else:
                good = middle
        return LeftOut(suspects[bad - 1], failure.check.reason) if bad else None

    def _build(self, settings: Settings, journal: Journal) -> Build:
        build = self._builder(self._original, settings, journal)
        require_readable(build.model)
        return build

    def _attempt(self, settings: Settings, checker: Checker) -> Attempt:
        """No probe is long enough to pass the memory budget, so a second build takes the blocks on all of them."""
        attempt = self._compared(settings, checker)
        if attempt.check.status != "passed" or BLOCKS not in attempt.journal.rewrites_done():
            return attempt
        rehearsal = self._compared(replace(settings, rehearsal=True), checker)
        if rehearsal.program:
            checker.discard(rehearsal.program)
        if rehearsal.failed:
            return replace(attempt, check=replace(rehearsal.check, reason=f"in blocks, {rehearsal.check.reason}"))
        return attempt

    def _compared(self, settings: Settings, checker: Checker) -> Attempt:
        journal = Journal()
        try:
            build = self._build(settings, journal)
        except OnnxloopError:
            raise
        except Exception as error:
            if not checker.probes:
                self._require_valid_original(strictly=True)
            reason = f"it raised {type(error).__name__}: {one_line(error)}"
            return Attempt(Build(self._original), journal, Check("differs", reason))
        self._progress("Checking against the original")
        if not checker.probes:
            self._require_valid_original()
        if (flaw := _flaw(build.model)) and not self._original_flaw:
            return Attempt(build, journal, Check("differs", f"the result is not valid ONNX: {flaw}"))
        program = checker.stage(build.model, build.library if build.runs_here else None, build.suffix)
        check = checker.compare(*dict.fromkeys([replace(program, library=None), program]))
        if build.library and not build.runs_here:
            check = replace(check, notes=[*check.notes, "the library is for another platform and was not run"])
        if settings.device == "cuda":
            unrun = "; the CUDA kernels were not run" if build.library else ""
            check = replace(check, notes=[*check.notes, f"the check ran on the CPU provider{unrun}"])
        return Attempt(build, journal, check, program)

    @cached_property
    def _original_flaw(self) -> str:
        return _flaw(self._original)

    def _require_valid_original(self, strictly: bool = False) -> None:
        """Asked only after something failed: ONNX Runtime runs many models that the ONNX checker refuses."""
        if flaw := _flaw(self._original, strictly):
            raise OnnxloopError(f"the model is not valid ONNX: {flaw}")


def _flaw(model: ModelProto, strictly: bool = False) -> str:
    try:
        if fits_one_file(model):
            onnx.checker.check_model(model, full_check=strictly)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return one_line(error)
    return ""
