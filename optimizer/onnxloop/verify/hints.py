"""What a model's maker knows of its inputs, kept in its metadata so that the check need not guess."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np
from onnx import ModelProto

_KEY = "onnxloop.input_hints"


@dataclass(frozen=True)
class Hints:
    sizes: Sequence[Mapping[str, int]] = ()  # of dimensions and single integers, by name; the first is typical
    ranges: Mapping[str, Sequence[int]] = field(default_factory=dict)  # an input's least value, and its bound
    masks: Mapping[str, str] = field(default_factory=dict)  # inputs [batch, length] of ones, padded "left" or "right"

    @classmethod
    def of(cls, model: ModelProto) -> "Hints":
        """None are needed, so those that cannot be read count as none."""
        text = next((entry.value for entry in model.metadata_props if entry.key == _KEY), "{}")
        try:
            found = cls(**json.loads(text))
            sizes = [{name: max(int(size), 0) for name, size in each.items()} for each in found.sizes]
            ranges = {name: (int(low), int(high)) for name, (low, high) in found.ranges.items()}
            return cls(sizes, ranges, dict(found.masks))
        except (ValueError, TypeError, AttributeError, OverflowError):
            return cls()

    def write(self, model: ModelProto) -> None:
        model.metadata_props.add(key=_KEY, value=json.dumps(asdict(self)))

    def covers(self, name: str) -> bool:
        return name in self.ranges or name in self.masks

    def values(self, name: str, shape: Sequence[int], random: np.random.Generator) -> np.ndarray:
        """For an input that it `covers`. Integers are to be rounded down."""
        if name in self.ranges:
            low, high = self.ranges[name]
            return random.uniform(low, high, shape)
        if len(shape) != 2:
            return np.ones(shape)
        rows, length = shape
        mask = np.arange(length) >= np.arange(rows)[:, None] % max(length, 1)
        return mask if self.masks[name] == "left" else mask[:, ::-1]
