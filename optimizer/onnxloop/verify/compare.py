"""When two outputs count as the same."""

import math
from typing import Any, NamedTuple

import numpy as np

TOLERANCE = {"float16": 4e-3, "float32": 2e-4, "float64": 1e-9}  # as a share of each element's scale
SMALLEST_SCALE = 1e-3
MOST_MEDIANS = 8  # normal values stay below this many times their median magnitude
OUTLIER_GAP = 32
NOISE_FACTOR = 4  # a rewrite rounds differently at every step; a nudge only at the inputs
CHAOTIC_DISTANCE = 500  # in tolerances: for float32, a tenth of the scale


class Noise(NamedTuple):
    """How far one of the original's outputs moves when its inputs change in the last place, and how much of it."""

    distance: float = 0.0
    strays: int = 0

    @classmethod
    def of(cls, nudged: list[Any], expected: Any) -> "Noise":
        moves = [errors(output, expected) for output in nudged]
        farthest = max((float(move.max(initial=0)) for move in moves), default=0.0)
        return cls(farthest, max((int((NOISE_FACTOR * move > 1).sum()) for move in moves), default=0))

    @property
    def chaotic(self) -> bool:
        return self.distance >= CHAOTIC_DISTANCE

    def explains(self, apart: np.ndarray) -> bool:
        """A few sensitive elements excuse only a few. Chaotic ones can land anywhere, so only their number counts."""
        few = (apart > 1).sum() <= NOISE_FACTOR * self.strays
        return bool(few and (apart.max() <= NOISE_FACTOR * self.distance or (self.chaotic and apart.max() < math.inf)))


def scales(expected: np.ndarray) -> np.ndarray:
    """What each element's error is a share of: its own magnitude, or more, since a small one may be a difference.

    That floor is the largest ordinary magnitude. Masks can be most of a tensor, so the median alone would not do:
    whatever lies beyond a wide gap is set aside first.
    """
    magnitudes = np.where(np.isfinite(expected), np.abs(expected), 0).astype(np.float64)
    ordinary = np.sort(magnitudes[np.isfinite(expected)])
    if (gaps := np.flatnonzero(ordinary[1:] / OUTLIER_GAP > np.maximum(ordinary[:-1], 1))).size:
        ordinary = ordinary[: gaps[0] + 1]
    ordinary = ordinary[ordinary > 0]
    floor = min(float(ordinary[-1]), MOST_MEDIANS * float(ordinary[(ordinary.size - 1) // 2])) if ordinary.size else 0
    return np.maximum(magnitudes, max(floor, SMALLEST_SCALE))


def errors(got: Any, expected: Any) -> np.ndarray:
    """How far apart the elements are, in tolerances. It may be empty if all are equal, or one infinity."""
    same, different = np.zeros(0), np.array([math.inf])
    if isinstance(expected, dict) and isinstance(got, dict) and got.keys() == expected.keys():
        return errors(*(np.array([side[key] for key in expected], np.float32) for side in (got, expected)))
    if isinstance(expected, list) and isinstance(got, list) and len(got) == len(expected):
        return np.concatenate([same, *map(errors, got, expected)])
    if not (isinstance(got, np.ndarray) and isinstance(expected, np.ndarray)):
        return same if got is None and expected is None else different
    if got.size == expected.size == 0:
        return same  # ONNX Runtime takes the shape of an empty stack from annotations
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return different
    if np.array_equal(got, expected):
        return same
    if expected.dtype.name not in TOLERANCE:
        return np.where(got == expected, 0, math.inf).ravel()
    got, expected = got.ravel(), expected.ravel()
    with np.errstate(invalid="ignore", over="ignore"):
        apart = np.abs(got.astype(np.float64) - expected) / scales(expected) / TOLERANCE[expected.dtype.name]
    apart[np.isnan(apart)] = math.inf
    apart[(got == expected) | (np.isnan(got) & np.isnan(expected))] = 0
    return apart


def distance(got: Any, expected: Any) -> float:
    """How far apart two outputs are, in tolerances: up to 1 is the same; infinite if more than rounding differs."""
    return float(errors(got, expected).max(initial=0))


def has_values(output: Any) -> bool:
    """Whether agreeing with it says anything: an empty output, or one of NaNs, agrees with almost any model."""
    if isinstance(output, list):
        return any(map(has_values, output))
    if isinstance(output, np.ndarray):
        return not np.isnan(output).all() if output.dtype.kind == "f" else output.size > 0
    return bool(output)


def describe_difference(got: Any, expected: Any) -> str:
    if not (isinstance(got, np.ndarray) and isinstance(expected, np.ndarray)):
        return "has other contents"
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"is {got.dtype}{list(got.shape)} instead of {expected.dtype}{list(expected.shape)}"
    if math.isfinite(tolerances := distance(got, expected)):
        return f"is off by {describe_distance(tolerances, expected)}"
    return "has other NaNs or infinities" if expected.dtype.kind == "f" else "has other values"


def describe_distance(tolerances: float, expected: Any) -> str:
    if not math.isfinite(tolerances):
        return "more than rounding"
    if not isinstance(expected, np.ndarray):
        return f"{tolerances:.2g} tolerances"
    return f"{tolerances * TOLERANCE[expected.dtype.name]:.2g} of an element's scale"


def nudge(value: Any, ulps: int, random: np.random.Generator) -> Any:
    """Floats moved by about `ulps` units in the last place, each up or down; anything else as it is."""
    if isinstance(value, list):
        return [nudge(item, ulps, random) for item in value]
    if not isinstance(value, np.ndarray) or value.dtype.name not in TOLERANCE:
        return value
    factors = 1 + random.choice([-ulps, ulps], value.shape) * float(np.finfo(value.dtype).eps)
    return np.asarray(value * factors, value.dtype)
