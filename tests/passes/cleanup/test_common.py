import numpy as np
import pytest

from support import STEPS, all_but, loop, normal, operators, optimized, parse


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ("Add(x, w)", "Add(same, x)", 1),
        ("Sub(x, w)", "Sub(w, x)", 2),
        ("Elu<alpha = 1.0>(x)", "Elu<alpha = 2.0>(x)", 2),
        ("RandomNormalLike<seed = 1.0>(x)", "RandomNormalLike<seed = 1.0>(x)", 2),
    ],
)
def test_only_equal_pure_nodes_are_shared(first, second, count):
    text = f"g (float[N,3] x) => (float[N,3] y) {{ a = {first} b = {second} y = Max(a, b) }}"
    model = parse(text, w=normal(3), same=normal(3))
    result, _ = optimized(model, [{"x": normal(n, 3)} for n in STEPS], skip=all_but())
    assert len(result.graph.node) == count + 1


@pytest.mark.parametrize(("place", "count"), [("before", 1), ("after", 2)])
def test_a_body_reuses_what_was_computed_before_it(place, count):
    signature = "(int64 n, float[3] x) => (float[3] y, float[3] z)"
    model = loop(signature, ["float[3] h = x -> h2 -> y"], "e = Exp(x) h2 = Add(h, e)", **{place: "z = Exp(x)"})
    result, _ = optimized(model, [{"n": np.array(n), "x": normal(3)} for n in STEPS], skip=all_but())
    assert operators(result)["Exp"] == count
