"""The transcendental functions against float64, in every variant."""

import math

import numpy as np
import pytest
from handwritten import BUILDS, Handwritten, source_of
from standalone import run_kernel

pytestmark = [pytest.mark.parametrize("build", BUILDS), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

# The reference, and the worst error allowed in units of the last place.
FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 2),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "tanh": (np.tanh, 5.5),
    "erf": (np.vectorize(math.erf), 6),
    "sin": (np.sin, 2.5),
    "cos": (np.cos, 2.5),
    "pow": (np.power, 0.75),
}
FLOAT = np.finfo(np.float32)
MAGNITUDES = [0, FLOAT.smallest_subnormal, FLOAT.tiny, 0.5, 1, 1.5, 2, 3, 200, 2**24 - 1, 1e20, FLOAT.max, np.inf]
SPECIAL = np.array([*MAGNITUDES, *np.negative(MAGNITUDES), np.nan], np.float32)


def kernel_for(name):
    """The function by vectors, and by scalars."""
    inputs = ["x0", "x1"] if name == "pow" else ["x0"]
    vectors = ", ".join(f"load_some_vf32({x} + i, min_i64(n - i, LANES))" for x in inputs)
    body = f"""
        f32 *y = call->output(call, 0, &n, 1);
        for (i64 i = 0; i < n; i += LANES) store_some_vf32(y + i, {name}_vf32({vectors}), min_i64(n - i, LANES));
        n = min_i64(n, 2000);
        y = call->output(call, 1, &n, 1);
        for (i64 i = 0; i < n; i++) y[i] = {name}_f32({", ".join(f"{x}[i]" for x in inputs)});"""
    return Handwritten(name, ["f4"] * len(inputs), ["f4", "f4"], body)


def evaluate(build, name, *inputs):
    variant, cc = build
    source = source_of(map(kernel_for, FUNCTIONS), variant)
    inputs = [np.asarray(x, np.float32) for x in inputs]
    by_vectors, by_scalars = run_kernel(source, variant, list(FUNCTIONS).index(name), inputs, cc=cc)
    np.testing.assert_array_equal(by_scalars, by_vectors[: len(by_scalars)])
    return by_vectors


def check(build, name, *inputs):
    reference, bound = FUNCTIONS[name]
    inputs = [np.asarray(x, np.float32) for x in inputs]
    actual, exact = evaluate(build, name, *inputs), reference(*(x.astype(np.float64) for x in inputs))
    rounded = exact.astype(np.float32)
    finite, numbers = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(rounded[numbers]))
    unit = np.maximum(np.ldexp(1.0, np.frexp(exact)[1] - 24) * (exact != 0), FLOAT.smallest_subnormal)
    error = np.where(finite, abs(actual - exact) / unit, 0)
    assert error.max() <= bound, [x[error.argmax()] for x in inputs]
    return actual


def any_floats(rng, count):
    return rng.integers(2**32, size=count, dtype=np.uint32).view(np.float32)


def around(centres, steps=32):
    return (np.array(centres, np.float32).view(np.int32)[:, None] + np.arange(-steps, steps, dtype=np.int32)).view("f4")


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "pow"])
def test_error_over_the_whole_range(build, name):
    rng = np.random.default_rng(0)
    edges = [1, -1, 2**0.5, 0.5**0.5, 88.72284, -87.33654, -103.97208, -176, 10, 4.25, 2**19, FLOAT.tiny]
    quarter_turns = np.pi / 2 * np.concatenate([np.arange(1, 50), rng.integers(1, 2**19, 200)])
    spread = [rng.uniform(-scale, scale, 25_000) for scale in (1, 10, 110, 2**20)]
    x = np.concatenate([SPECIAL, any_floats(rng, 100_000), around([*edges, *quarter_turns]).ravel(), *spread])
    actual = check(build, name, x)
    if name in ("sigmoid", "tanh", "erf", "sin", "cos"):
        assert np.nanmax(abs(actual)) == 1


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("exp", {0: 1, -200: 0, -1e30: 0, -np.inf: 0}),
        ("log", {1: 0}),
        ("log1p", {0: 0}),
        ("sigmoid", {0: 0.5, -200: 0, 200: 1, -np.inf: 0, np.inf: 1}),
        ("tanh", {0: 0, 10: 1, -20: -1, np.inf: 1}),
        ("erf", {0: 0, 4.25: 1, -20: -1, np.inf: 1}),
        ("sin", {0: 0, np.pi / 2: 1}),
        ("cos", {0: 1, np.pi: -1}),
    ],
)
def test_exact_values(build, name, pairs):
    assert evaluate(build, name, list(pairs)).tolist() == list(pairs.values())


def test_pow_over_the_whole_range(build):
    rng, count = np.random.default_rng(0), 40_000
    check(build, "pow", *(grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL)))
    check(build, "pow", any_floats(rng, count), any_floats(rng, count))
    check(build, "pow", rng.normal(0, 4, count), rng.integers(-40, 40, count))
    for x in (abs(any_floats(rng, count)), rng.uniform(0.5, 2, count), 1 + rng.normal(0, 1e-5, count)):
        check(build, "pow", x, rng.uniform(-155, 130, count) / np.log2(x))  # results of every size


def test_pow_is_exact_where_it_can_be(build):
    cases = [(x, y, x**y) for x in range(-300, 300) for y in range(25) if abs(x**y) <= 2**24]
    cases += [(2, y, 2.0**y) for y in range(-149, 128)] + [(x * x, 0.5, x) for x in range(4096)]
    x, y, expected = zip(*cases, strict=True)
    np.testing.assert_array_equal(evaluate(build, "pow", x, y), expected)
