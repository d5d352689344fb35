import numpy as np

from support import STEPS, all_but, loop, normal, operators, optimized, parse, per_step

FEEDS = [{"x": normal(n, 3)} for n in STEPS]


def folded(lines, result="float[?,?]", **weights):
    model = parse(f"g (float[N,3] x) => ({result} y) {{ {lines} }}", **weights)
    return operators(optimized(model, FEEDS, skip=all_but())[0])


def test_constants_fold():
    assert folded("c = Constant<value_floats = [1.0, 2.0, 3.0]>() e = Exp(c) y = Mul(x, e)") == {"Mul": 1}


def test_fixed_sizes_fold_and_others_stay():
    lines = "s = Shape(x) y = Gather(s, axis)"
    assert folded(lines, "int64", axis=1) == {"Identity": 1}
    assert folded(lines, "int64", axis=0) == {"Shape": 1, "Gather": 1}


def test_a_tensor_that_is_only_measured_is_not_computed():
    assert "Exp" not in folded("e = Exp(x) y = Shape(e)", "int64[2]")


def test_a_large_result_stays_a_computation():
    assert folded("y = Expand(w, shape)", w=normal(1), shape=[300, 300]) == {"Expand": 1}


def test_random_numbers_are_not_frozen():
    assert "RandomNormalLike" in folded("y = RandomNormalLike<seed = 1.0>(w)", w=normal(2, 2))


def test_an_initializer_that_can_be_fed_is_no_constant():
    model = parse("g (float[3] w) => (float[3] y) { y = Exp(w) }", w=normal(3))
    optimized(model, [{}, {"w": normal(3, seed=1)}])


def test_only_sizes_that_stay_the_same_leave_a_loop():
    for step, moved in [("Sin(h)", True), ("Concat<axis = 0>(h, x)", False)]:
        states = ["float[?,3] h = x -> h2 -> last", "int64[2] s -> y"]
        model = loop("(int64 n, float[N,3] x) => (int64[?,2] y)", states, f"h2 = {step} s = Shape(h)")
        result, _ = optimized(model, [{"n": np.array(n), "x": normal(2, 3)} for n in STEPS], skip=all_but())
        assert ("Shape" not in per_step(result)) == moved
