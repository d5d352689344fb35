"""Random loop programs give the same results after `optimize` and `compile`, with the built-in check off.

ONNXLOOP_EXAMPLES=1000 tries more of them. A failure prints the smallest program found, as ONNX text.
"""

import os
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, assume, given, settings

import onnxloop
from onnxloop.runtime.session import Program
from onnxloop.verify.runner import RunError, Runner
from random_programs import MORE_SIZES, SIZES, programs
from support import per_step

EXAMPLES = int(os.environ.get("ONNXLOOP_EXAMPLES", "100"))
TIMEOUT = 60
TOLERANCES = {"float32": 2e-4, "float64": 1e-9}
NUDGES = (1 - 1e-6, 1 + 1e-6)
LONGEST_NESTED = 70  # steps, of which loops in a loop take the square


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def runner():
    with Runner() as runner:
        yield runner


def strays(got, expected):
    """How many elements differ. The programs keep their numbers near 1, so each is held to that or to its own size.

    This is not the check's comparison, whose faults it would share.
    """
    if expected.size == 0 or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return got.size + expected.size
    if expected.dtype.kind != "f":
        return np.count_nonzero(got != expected)
    tolerance = TOLERANCES[expected.dtype.name]
    return np.count_nonzero(~np.isclose(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True))


def agree(outputs, expected):
    return not any(map(strays, outputs, expected))


def without_names(model):
    """ONNX Runtime may itself fail on an original whose dimension names mislead it."""
    plain = onnx.ModelProto.FromString(model.SerializeToString())
    for dim in (dim for value in plain.graph.input for dim in value.type.tensor_type.shape.dim):
        dim.ClearField("dim_param")
    return plain


def assert_same_results(runner, folder, program, verb, **options):
    original = Program(folder / "reference.onnx", optimized=False)
    onnx.save(without_names(program.model), original.path)
    onnx.save(program.model, folder / "original.onnx")
    result = verb(folder / "original.onnx", folder / "result.onnx", check=False, **options)
    onnx.checker.check_model(result.output)
    rewritten = [Program(result.output, library, False) for library in dict.fromkeys([None, result.library_path])]
    rewritten.append(replace(rewritten[-1], optimized=True))
    try:
        for sizes in SIZES + MORE_SIZES:
            if sizes["T"] > LONGEST_NESTED and has_nested_loops(program.model):
                continue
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
                if not agree(outputs, expected) and not (sizes in MORE_SIZES and is_touchy(runner, original, feed)):
                    raise AssertionError(f"{sizes}, {candidate}: {list(map(strays, outputs, expected))} stray elements")
    finally:
        for loaded in (original, replace(original, optimized=True), *rewritten):
            runner.unload(loaded)


def has_nested_loops(model):
    return per_step(model).keys() & {"Loop", "Scan"}


def is_touchy(runner, original, feed):
    """Over hundreds of steps, some value falls next to a threshold, or a recurrence magnifies rounding."""
    nudged = [
        {name: np.asarray(x * x.dtype.type(by)) if x.dtype.kind == "f" else x for name, x in feed.items()}
        for by in NUDGES
    ]
    low, high = (runner.run(original, inputs, TIMEOUT)[0] for inputs in nudged)
    return not agree(*([x.astype("f") if x.dtype.kind == "f" else x for x in outputs] for outputs in (low, high)))


def survives_optimizations(runner, original, feed, expected):
    """ONNX Runtime's own optimizer is wrong on some loops, which is no fault of a rewrite."""
    with suppress(RunError):
        return agree(runner.run(replace(original, optimized=True), feed, TIMEOUT)[0], expected)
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
