"""The ONNX standard's node tests through the rewrites and the kernels, with the built-in check off.

    python tests/robust/standard_nodes.py [PART_OF_A_NAME ...]

A lone node gives a loop compiler nothing to do, so each test also runs with constant operands and as a loop's body.
Whatever ONNX Runtime returns for the original, it must return for each result. The cases come from the onnx package.
"""

import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_node_model_tests

import onnxloop
from onnxloop.graph.protos import copy_of, names_of
from onnxloop.kernels.build.targets import host_target
from onnxloop.kernels.build.toolchain import build_library
from onnxloop.kernels.compiler import extract_kernels
from onnxloop.kernels.cpu.source import cpu_source
from onnxloop.passes.journal import Journal, Settings
from onnxloop.passes.pipeline import PASSES, Stage
from onnxloop.passes.prepare import OLDEST_OPSET
from onnxloop.runtime.session import Program
from onnxloop.verify.compare import describe_difference, distance
from onnxloop.verify.runner import RunError, Runner

STEPS = 3
NEWEST_OPSET = 28  # that ONNX Runtime loads
CASES_PER_LIBRARY = 40
SECONDS = 60
KEEP_IN_THE_LOOP = frozenset(entry.name for entry in PASSES if entry.stage > Stage.STRUCTURE)


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feed: dict
    expected: tuple = ()
    is_loop: bool = False


def standard_cases():
    with warnings.catch_warnings(action="ignore"):
        tests = load_node_model_tests()
    cases = []
    for test in tests:
        model = copy_of(test.model)
        for entry in model.opset_import:  # most operators are the same in the opset before
            entry.version = min(entry.version, NEWEST_OPSET)
        feed = dict(zip(names_of(model.graph.input), map(_as_array, test.data_sets[0][0]), strict=True))
        cases.append(Case(test.name, model, feed, tuple(map(_as_array, test.data_sets[0][1]))))
    return cases


def _as_array(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _meets_standard(got, expected):
    """Loosely: this only leaves out the tests that ONNX Runtime gets wrong."""
    if not isinstance(expected, np.ndarray):
        return True
    return np.shape(got) == expected.shape and (expected.dtype.kind != "f" or distance(got, expected) < 100)


def forms(case):
    yield case
    values = [*case.model.graph.input, *case.model.graph.output]
    if case.feed and all(value.type.HasField("tensor_type") for value in values):
        first, *others = case.feed
        sizes = [name for name in others if case.feed[name].dtype.kind in "iu"]
        yield _with_constants(case, [first, *others], "constant")
        yield _in_loop(case)
        yield _in_loop(_with_free_sizes(_with_constants(case, sizes, "free")))
        for label, names in {"weights": others, "sizes": sizes if sizes != others else []}.items():
            if names:
                yield _in_loop(_with_constants(case, names, label))


def _with_constants(case, names, label):
    model = copy_of(case.model)
    model.ir_version = max(model.ir_version, 4)
    model.graph.ClearField("input")
    model.graph.input.extend(value for value in case.model.graph.input if value.name not in names)
    model.graph.initializer.extend(numpy_helper.from_array(case.feed[name], name) for name in names)
    return Case(f"{case.name}+{label}", model, {name: value for name, value in case.feed.items() if name not in names})


def _with_free_sizes(case):
    for value in case.model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value != 1:
                dim.dim_param = f"n{dim.dim_value}"
    for value in case.model.graph.output:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return case


def _in_loop(case):
    model = onnxloop.wrap(case.model, slice=list(case.feed)).model
    model.ir_version = max(model.ir_version, 4)
    for entry in model.opset_import:
        entry.version = entry.version if entry.domain else max(entry.version, OLDEST_OPSET)
    first = next(iter(case.feed))
    feed = {
        name: np.stack([np.roll(value, step * (name == first or value.dtype.kind == "f")) for step in range(STEPS)])
        for name, value in case.feed.items()
    }
    return Case(f"{case.name}+loop", model, feed, is_loop=True)


class Trial:
    """Counts what was compared, and lists what differs."""

    def __init__(self, folder, runner):
        self._folder, self._runner, self._numbers = folder, runner, count()
        self.counts, self.faults = Counter(), []

    def run(self, cases):
        results, programs = [], {}
        for case in (form for standard in cases if self._passes(standard) for form in forms(standard)):
            if (expected := self._reference(case)) is None:
                continue
            try:
                results.append((case, expected, "optimize", onnxloop.optimize(case.model, check=False).model, False))
                for skip in {frozenset(), KEEP_IN_THE_LOOP if case.is_loop else frozenset()}:
                    model, kernels = extract_kernels(case.model, Settings(skip), Journal())
                    results.append((case, expected, "compile" + " in the loop" * bool(skip), model, bool(kernels)))
                    programs |= kernels
            except Exception as error:
                self.faults.append(f"{case.name}: raised {error!r}")
        try:
            library = self._library(programs)
        except Exception as error:
            if len(cases) == 1:
                self.faults.append(f"{cases[0].name}: no library: {error!r}")
            else:
                self.run(cases[: len(cases) // 2])
                self.run(cases[len(cases) // 2 :])
            return
        self.counts["cases"] += len({case.name for case, *_ in results})
        for case, expected, verb, model, has_kernels in results:
            self._compare(case, expected, verb, model, None)
            if has_kernels:
                self.counts["with kernels"] += 1
                self._compare(case, expected, f"{verb}, with the library", model, library)

    def _library(self, programs):
        """One for many cases, and in one instruction set: building is most of the cost."""
        if not programs:
            return None
        target = host_target()
        path, variant = self._folder / f"{next(self._numbers)}{target.suffix}", target.variants[-1]
        path.write_bytes(build_library({variant: cpu_source(programs, variant)}, target))
        return path

    def _outputs(self, model, feed, library=None, runs=1):
        onnx.save(model, path := self._folder / "model.onnx")
        program = Program(path, library, optimized=False)
        try:
            return [self._runner.run(program, feed, SECONDS)[0] for _ in range(runs)]
        finally:
            self._runner.unload(program)

    def _reference(self, case):
        """None unless ONNX Runtime runs it, and gives the same twice: some operators draw, or update their weights."""
        try:
            first, second = self._outputs(case.model, case.feed, runs=2)
        except RunError:
            return None
        return None if distance(first, second) else first

    def _passes(self, case):
        outputs = self._reference(case)
        return outputs is not None and all(map(_meets_standard, outputs, case.expected))

    def _compare(self, case, expected, verb, model, library):
        try:
            (outputs,) = self._outputs(model, case.feed, library)
        except RunError as error:
            self.faults.append(f"{case.name}: {verb}: {error}")
            return
        for name, got, wanted in zip(names_of(case.model.graph.output), outputs, expected, strict=True):
            if distance(got, wanted) > 1:
                self.faults.append(f"{case.name}: {verb}: {name} {describe_difference(got, wanted)}")


def try_cases(cases, report=lambda trial: None):
    with tempfile.TemporaryDirectory() as folder, Runner() as runner:
        trial = Trial(Path(folder), runner)
        for start in range(0, len(cases), CASES_PER_LIBRARY):
            trial.run(cases[start : start + CASES_PER_LIBRARY])
            report(trial)
    return trial


def main():
    chosen = [case for case in standard_cases() if any(part in case.name for part in sys.argv[1:] or [""])]
    shown = set()

    def report(trial):
        print(*(fault for fault in trial.faults if fault not in shown), dict(trial.counts), sep="\n", flush=True)
        shown.update(trial.faults)

    sys.exit(bool(try_cases(chosen, report).faults))


if __name__ == "__main__":
    main()
