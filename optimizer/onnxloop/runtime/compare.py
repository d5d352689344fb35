"""When two outputs count as the same."""

import math
from typing import Any

import numpy as np

TOLERANCE = {"float16": 4e-3, "float32": 2e-4, "float64": 1e-9}  # as a share of the output's largest value
SMALLEST_SCALE = 1e-3


def distance(got: Any, expected: Any) -> float:
    """How far apart two outputs are, in tolerances: up to 1 is the same; infinite if more than rounding differs."""
    if isinstance(expected, dict) and isinstance(got, dict) and got.keys() == expected.keys():
        return distance(*(np.array([side[key] for key in expected], np.float32) for side in (got, expected)))
    if isinstance(expected, list) and isinstance(got, list) and len(got) == len(expected):
        return max(map(distance, got, expected), default=0.0)
    if not (isinstance(got, np.ndarray) and isinstance(expected, np.ndarray)):
        return 0.0 if got is None and expected is None else math.inf
    if got.size == expected.size == 0:
        return 0.0  # ONNX Runtime takes the shape of an empty stack from annotations
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if expected.dtype.name not in TOLERANCE:
        return 0.0 if np.array_equal(got, expected) else math.inf
    finite = np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    reference = expected[finite].astype(np.float64)
    bound = TOLERANCE[expected.dtype.name] * np.abs(reference).max(initial=SMALLEST_SCALE)
    return float(np.abs(got[finite] - reference).max(initial=0) / bound)


def strays(got: Any, expected: Any) -> float:
    """How many elements of a float tensor miss the tolerance on their own scale; infinite for anything else."""
    if not isinstance(expected, np.ndarray) or expected.dtype.name not in TOLERANCE or got.shape != expected.shape:
        return math.inf
    tolerance = TOLERANCE[expected.dtype.name]
    return int((~np.isclose(got, expected, tolerance, tolerance * SMALLEST_SCALE, equal_nan=True)).sum())


def describe_difference(got: Any, expected: Any) -> str:
    if not (isinstance(got, np.ndarray) and isinstance(expected, np.ndarray)):
        return "has other contents"
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"is {got.dtype}{list(got.shape)} instead of {expected.dtype}{list(expected.shape)}"
    if math.isfinite(tolerances := distance(got, expected)):
        return f"is off by {tolerances * TOLERANCE[expected.dtype.name]:.2g} of its largest value"
    return "has other NaNs or infinities" if expected.dtype.kind == "f" else "has other values"


def nudge(value: Any, ulps: int, random: np.random.Generator) -> Any:
    """Floats moved by about `ulps` units in the last place, each up or down; anything else as it is."""
    if isinstance(value, list):
        return [nudge(item, ulps, random) for item in value]
    if not isinstance(value, np.ndarray) or value.dtype.name not in TOLERANCE:
        return value
    factors = 1 + random.choice([-ulps, ulps], value.shape) * float(np.finfo(value.dtype).eps)
    return np.asarray(value * factors, value.dtype)
