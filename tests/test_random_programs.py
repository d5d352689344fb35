"""Random loop programs give the same results after `optimize` and `compile`, with the built-in check off.

ONNXLOOP_EXAMPLES=1000 tries more of them. A failure prints the smallest program found, as ONNX text.
"""

import os
from contextlib import suppress
from dataclasses import replace

import onnx
import pytest
from hypothesis import HealthCheck, assume, given, settings

import onnxloop
from onnxloop.runtime.compare import describe_difference, distance
from onnxloop.runtime.runner import RunError, Runner
from onnxloop.runtime.session import Program
from random_programs import SIZES, programs

EXAMPLES = int(os.environ.get("ONNXLOOP_EXAMPLES", "100"))
TIMEOUT = 60


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def runner():
    with Runner() as runner:
        yield runner


def assert_same_results(runner, folder, program, verb, **options):
    original = Program(folder / "original.onnx", optimized=False)
    onnx.save(program.model, original.path)
    result = verb(original.path, folder / "result.onnx", check=False, **options)
    onnx.checker.check_model(result.output)
    rewritten = [Program(result.output, library, False) for library in dict.fromkeys([None, result.library_path])]
    rewritten.append(replace(rewritten[-1], optimized=True))
    try:
        for sizes in SIZES:
            feed = program.feed(sizes)
            try:
                expected, _ = runner.run(original, feed, TIMEOUT)
            except RunError:
                assume(sizes != SIZES[0])  # ONNX Runtime loses a captured value when it drops a pair of Casts
                continue
            for candidate in rewritten:
                if candidate.optimized and not survives_optimizations(runner, original, feed, expected):
                    continue
                try:
                    outputs, _ = runner.run(candidate, feed, TIMEOUT)
                except RunError as error:
                    raise AssertionError(f"{sizes}, {candidate}: {error}") from None
                for index, pair in enumerate(zip(outputs, expected, strict=True)):
                    assert distance(*pair) <= 1, f"{sizes}, {candidate}: output {index} {describe_difference(*pair)}"
    finally:
        for loaded in (original, replace(original, optimized=True), *rewritten):
            runner.unload(loaded)


def survives_optimizations(runner, original, feed, expected):
    """ONNX Runtime's own optimizer is wrong on some loops, which is no fault of a rewrite."""
    with suppress(RunError):
        return distance(runner.run(replace(original, optimized=True), feed, TIMEOUT)[0], expected) <= 1
    return False


@examples(EXAMPLES)
@given(program=programs())
def test_optimize(runner, tmp_path_factory, program):
    assert_same_results(runner, tmp_path_factory.mktemp("optimize"), program, onnxloop.optimize)


@examples(EXAMPLES // 4)
@given(program=programs())
def test_optimize_with_unroll(runner, tmp_path_factory, program):
    assert_same_results(runner, tmp_path_factory.mktemp("unroll"), program, onnxloop.optimize, unroll=True)


@pytest.mark.parametrize("budget", [1, 300])
@examples(EXAMPLES // 4)
@given(program=programs())
def test_optimize_in_blocks(runner, tmp_path_factory, budget, program):
    assert_same_results(runner, tmp_path_factory.mktemp("blocks"), program, onnxloop.optimize, memory_budget=budget)


@examples(EXAMPLES // 4)
@given(program=programs())
def test_compile(runner, tmp_path_factory, program):
    assert_same_results(runner, tmp_path_factory.mktemp("compile"), program, onnxloop.compile)
