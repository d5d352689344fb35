import numpy as np
import pytest

from onnxloop.passes.journal import Journal, Settings
from onnxloop.passes.pipeline import optimize_model
from support import STEPS, all_but, loop, normal, operators, optimized, parse


@pytest.mark.parametrize(
    ("body", "needed"),
    [
        ("h2 = Sin(h)", False),
        ("h2 = Add(h, g)", True),
        ("h2 = Sin(h) m = ReduceMin<keepdims = 0>(g) on = Less(m, level)", True),
    ],
)
def test_a_carry_stays_only_if_a_result_or_the_condition_needs_it(body, needed):
    states = ["float[3] h = x -> h2 -> y", "float[3] g = x -> g2 -> unused", "float[3] e -> unread"]
    model = loop("(int64 n, float[3] x) => (float[3] y)", states, f"g2 = Cos(g) e = Exp(h) {body}", level=np.float32(0))
    result, _ = optimized(model, [{"n": np.array(n), "x": normal(3)} for n in STEPS], skip=all_but())
    assert ("Cos" in operators(result), "Exp" in operators(result)) == (needed, False)


def test_an_unread_result_of_an_if_goes():
    model = parse("""g (bool c, float[3] x) => (float[3] y) {
        unread, y = If(c) <then_branch = t () => (float[3] a, float[3] b) { a = Exp(x) b = Sin(x) },
                           else_branch = e () => (float[3] d, float[3] e) { d = Exp(x) e = Cos(x) }>
    }""")
    result, _ = optimized(model, [{"c": np.array(c), "x": normal(3)} for c in (True, False)], skip=all_but())
    assert operators(result) == {"If": 1, "Sin": 1, "Cos": 1}


def test_an_unknown_operator_stays():
    model = parse("g (float[3] x) => (float[3] y) { unread = custom.Log(x) y = Sin(x) }")
    model.opset_import.add(domain="custom", version=1)
    assert operators(optimize_model(model, Settings(), Journal())) == {"Log": 1, "Sin": 1}
