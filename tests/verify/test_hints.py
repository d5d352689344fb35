"""The check takes the inputs that a model's maker describes."""

from onnxloop.verify.check import Checker
from onnxloop.verify.hints import Hints
from outer_support import parse, running_sum


def test_probes_follow_the_hints():
    model = parse("""
        g (int64[B,L] ids, int64[B,L] mask, int64 n) => (int64[B,L] y) { kept = Mul(ids, mask) y = Add(kept, n) }""")
    Hints([{"B": 1, "L": 4, "n": 7}, {"B": 2, "n": 0}], {"ids": (10, 20)}, {"mask": "left"}).write(model)
    with Checker(model, {}) as checker:
        first, second = checker.probes
    assert (first.feed["ids"].shape, first.feed["n"], first.usual) == ((1, 4), 7, True)
    assert (second.feed["mask"].tolist(), second.feed["n"], second.usual) == ([[1, 1, 1], [0, 1, 1]], 0, False)
    assert all(10 <= token < 20 for token in second.feed["ids"].flat)


def test_damaged_hints_count_as_none():
    model = running_sum()
    model.metadata_props.add(key="onnxloop.input_hints", value='{"sizes": [3]}')
    assert Hints.of(model) == Hints()
