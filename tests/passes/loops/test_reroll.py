import numpy as np
import pytest

from support import all_but, loop, normal, operators, optimized, parse, per_step, reasons, usual

STEPS = 12
WEIGHTS = {"W": normal(3, 3) / 2, "R": normal(3, 3, seed=1) / 2, "first": np.array([0]), "second": np.array([1])}
PLAIN = "a{t} = MatMul(x{t}, W) b{t} = MatMul(h{p}, R) c{t} = Sub(a{t}, b{t}) h{t} = Atan(c{t})"
READS = {
    "gather": "x{t} = Gather(x, at{p})",
    "backwards": "x{t} = Gather(x, back{p})",
    "slice": "s{t} = Slice(x, low{p}, low{t}, first) x{t} = Squeeze(s{t}, first)",
    "unbind": "x{t} = Squeeze(part{t}, first)",
}


def unrolled(step=PLAIN, read="gather", special=None, steps=STEPS, result="h", later=""):
    """Step t sees x{t} and makes h{t}; p is the step before it, and q the one before that."""
    lines = [f"{', '.join(f'part{t + 1}' for t in range(steps))} = Split(x)"] if read == "unbind" else []
    weights = dict(WEIGHTS)
    for t in range(steps + 1):
        weights |= {
            f"at{t}": np.int64(t),
            f"back{t}": np.int64(-1 - t),
            f"low{t}": np.array([t]),
            f"k{t}": normal(3, seed=t),
        }
    for phase in (f"{READS[read]} {{step}}", later, f"y{{t}} = Unsqueeze({result}{{t}}, second)"):
        for t in range(1, steps + 1):
            text = phase.replace("{step}", (special or {}).get(t, step))
            lines.append(text.format(t=t, p=t - 1, q=max(t - 2, 0)))
    lines.append(f"y = Concat<axis = 1>({', '.join(f'y{t + 1}' for t in range(steps))}) z = Identity(h{steps})")
    signature = f"(float[{steps},B,3] x, float[B,3] h0) => (float[B,{steps},3] y, float[B,3] z)"
    return parse(f"g {signature} {{ g0 = Neg(h0) {' '.join(lines)} }}", **weights)


def rolled(model, **settings):
    steps = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    return optimized(model, [{"x": normal(steps, n, 3), "h0": normal(n, 3)} for n in (0, 1, 2)], **settings)


@pytest.mark.parametrize("read", READS)
def test_steps_become_one_loop_over_the_rows(read):
    result, _ = rolled(unrolled(read=read))
    assert operators(result)["Atan"] == per_step(result)["Atan"] == 1
    assert len(usual(result).node) < 10
    assert not per_step(result)["Gather"]


@pytest.mark.parametrize("at", [1, STEPS])
def test_an_irregular_end_stays_outside(at):
    result, _ = rolled(unrolled(special={at: "c{t} = Mul(x{t}, h{p}) h{t} = Atan(c{t})"}))
    assert (operators(result)["Atan"], per_step(result)["Atan"]) == (2, 1)


@pytest.mark.parametrize("odd", [PLAIN.replace("Sub(a{t}, b{t})", "Sub(b{t}, a{t})"), PLAIN.replace("h{p}", "h{q}")])
@pytest.mark.parametrize("at", [3, 7, 10])
def test_a_step_that_is_wired_otherwise_is_kept_apart(odd, at):
    result, _ = rolled(unrolled(special={at: odd}), small=True)
    assert 2 <= operators(result)["Atan"] < STEPS


def test_steps_may_read_further_back_and_have_their_own_numbers():
    step = "a{t} = Mul(h{q}, k{t}) b{t} = Add(a{t}, x{t}) c{t} = Sub(b{t}, h{p}) h{t} = Sin(c{t})"
    result, _ = rolled(unrolled(step))
    assert operators(result)["Sin"] <= 2


@pytest.mark.parametrize("interleaved", [True, False])
def test_stacked_layers(interleaved):
    layer = " d{t} = Mul(h{t}, g{p}) g{t} = Cos(d{t})"
    model = unrolled(PLAIN + layer, result="g") if interleaved else unrolled(later=layer, result="g")
    result, _ = rolled(model)
    assert operators(result)["Atan"] == operators(result)["Cos"] == 1


def test_the_order_in_the_file_does_not_matter():
    model = unrolled()
    pending, known, order = list(model.graph.node), {"x", "h0", *(w.name for w in model.graph.initializer)}, []
    rng = np.random.default_rng(0)
    while ready := [at for at, node in enumerate(pending) if known.issuperset(node.input)]:
        order.append(pending.pop(rng.choice(ready)))
        known.update(order[-1].output)
    model.graph.ClearField("node")
    model.graph.node.extend(order)
    assert operators(rolled(model)[0])["Atan"] <= 2


def test_few_steps_are_only_rolled_on_request():
    result, journal = rolled(unrolled(steps=5))
    assert not per_step(result)
    assert "faster unrolled" in reasons(journal, "reroll")
    assert per_step(rolled(unrolled(steps=5), small=True)[0])
    assert per_step(rolled(unrolled(steps=5), for_kernels=True)[0])
    assert not per_step(rolled(unrolled(), unroll=True)[0])


def test_tiny_steps_share_a_trip():
    chain = " ".join(f"a{t} = Add(h{t}, x) h{t + 1} = Sin(a{t})" for t in range(200))
    model = parse(f"g (float[2] x, float[2] h0) => (float[2] h200) {{ {chain} }}")
    feeds = [{"x": normal(2) / 9, "h0": normal(2)}]
    assert 1 < per_step(optimized(model, feeds)[0])["Sin"] < 25
    assert per_step(optimized(model, feeds, small=True)[0])["Sin"] == 1


@pytest.mark.parametrize(("ending", "sines"), [("", 1), ("g = Neg(h4)", 4)])
def test_partial_unrolling(ending, sines):
    body = " ".join(f"a{t} = Add(h{t}, x) h{t + 1} = Sin(a{t})" for t in range(4))
    states = [f"float[2] h0 = x -> {'g' if ending else 'h4'} -> y"]
    model = loop("(int64 n, float[2] x) => (float[2] y)", states, f"{body} {ending}")
    feeds = [{"n": np.array(n), "x": normal(2)} for n in (-1, 0, 1, 7)]
    result, _ = optimized(model, feeds, for_kernels=True)
    assert (operators(result)["Loop"], operators(result)["Sin"]) == (1, sines)


def test_two_halves_of_a_step_that_read_different_tensors_stay():
    body = "a = Mul(h0, x) h1 = Sin(a) b = Mul(h1, z) h2 = Sin(b)"
    model = loop("(int64 n, float[2] x, float[2] z) => (float[2] y)", ["float[2] h0 = x -> h2 -> y"], body)
    feeds = [{"n": np.array(n), "x": normal(2), "z": normal(2, seed=1)} for n in (0, 1, 7)]
    assert operators(optimized(model, feeds, for_kernels=True)[0])["Sin"] == 2


@pytest.mark.parametrize(("order", "left"), [((4, 2, 0), 0), ((0, 1, 3), 3)])
def test_evenly_spaced_rows_are_taken_at_once(order, left):
    taken = " ".join(f"r{at} = Gather<axis = 1>(x, at{at})" for at in order)
    joined = f"y = Concat<axis = 0>({', '.join(f'r{at}' for at in order)})"
    model = parse(
        f"g (float[2,5,3] x) => (float[6,3] y) {{ {taken} {joined} }}", **{f"at{n}": np.int64(n) for n in order}
    )
    result, _ = optimized(model, [{"x": normal(2, 5, 3)}], skip=all_but("rows"))
    assert operators(result)["Concat"] == bool(left)


def test_independent_heads_stay_apart():
    heads = " ".join(f"s{k} = Slice(x, at{k}, at{k + 1}) h{k} = Softmax(s{k})" for k in range(9))
    text = (
        f"g (float[18] x) => (float[18] y) {{ {heads} y = Concat<axis = 0>({', '.join(f'h{k}' for k in range(9))}) }}"
    )
    result, journal = optimized(parse(text, **{f"at{k}": np.array([2 * k]) for k in range(10)}), [{"x": normal(18)}])
    assert not per_step(result)
    assert "independent" in reasons(journal, "reroll")


def substitution(ends):
    """Each step adds to the start of a row its product with the corner above it."""
    lines, numbers = [], {"zero": np.array([0]), "one": np.array([1]), "width": np.array([40])}
    for k, end in enumerate(ends):
        numbers |= {f"i{k}": np.int64(k + 1), f"n{k}": np.array([end]), f"at{k}": np.full((1, 40), k + 1)}
        lines.append(f"""row{k} = Gather(a{k}, i{k}) head{k} = Slice(row{k}, zero, n{k})
            top{k} = Slice(a{k}, zero, n{k})
            corner{k} = Slice(top{k}, zero, n{k}, one) p{k} = MatMul(head{k}, corner{k}) s{k} = Add(head{k}, p{k})
            tail{k} = Slice(row{k}, n{k}, width) new{k} = Concat<axis=0>(s{k}, tail{k}) u{k} = Unsqueeze(new{k}, zero)
            a{k + 1} = ScatterElements(a{k}, at{k}, u{k})""")
    text = f"g (float[40,40] x) => (float[40,40] y) {{ a0 = Sin(x) {' '.join(lines)} y = Cos(a{len(ends)}) }}"
    return parse(text, **numbers), [{"x": normal(40, 40) / 8}]


def test_steps_over_a_growing_corner_become_a_loop_for_kernels():
    assert operators(optimized(*substitution(range(1, 13)), for_kernels=True)[0])["ScatterElements"] == 1
    assert operators(optimized(*substitution(range(1, 13)))[0])["ScatterElements"] == 12


def test_corners_that_grow_unevenly_stay():
    result, _ = optimized(*substitution([1, 2, 3, 5, 6, 9, 10, 11, 14, 15, 17, 20]), for_kernels=True)
    assert operators(result)["ScatterElements"] == 12


def test_a_first_state_of_zeros_starts_the_loop():
    lines = " ".join(f"m{k} = Mul(h{k}, x) h{k + 1} = Cos(m{k})" for k in range(6))
    model = parse(f"g (float[2,3] x) => (float[2,3] y) {{ {lines} y = Neg(h6) }}", h0=np.zeros((2, 3), np.float32))
    assert operators(optimized(model, [{"x": normal(2, 3)}], for_kernels=True)[0])["Cos"] == 1


def test_the_taps_of_a_short_filter_stay():
    numbers = {f"at{k}": np.array([k]) for k in range(12)} | {f"w{k}": normal(3, seed=k) for k in range(4)}
    lines = " ".join(f"s{k} = Slice(x, at{k}, at{k + 8}) m{k} = Mul(s{k}, w{k})" for k in range(4))
    model = parse(f"g (float[11,3] x) => (float[8,3] y) {{ {lines} y = Sum(m0, m1, m2, m3) }}", **numbers)
    assert "taps" in reasons(optimized(model, [{"x": normal(11, 3)}], for_kernels=True)[1], "reroll")


@pytest.mark.parametrize(("others", "loops"), [([], 1), (["Sin", "Erf", "Cos", "Atan", "Neg", "Softsign"], 0)])
def test_a_short_repeat_of_one_operator_among_others_is_no_loop(others, loops):
    ops = ["Tanh"] * 5 + others
    lines = " ".join(f"v{k + 1} = {op}(v{k})" for k, op in enumerate(ops))
    model = parse(f"g (float[B,3] v0) => (float[B,3] v{len(ops)}) {{ {lines} }}")
    result, _ = optimized(model, [{"v0": normal(n, 3)} for n in (0, 1, 2)], small=True)
    assert per_step(result)["Tanh"] == loops
