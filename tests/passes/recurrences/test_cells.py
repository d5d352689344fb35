import numpy as np
import onnx
import pytest

from support import STEPS, loop, nodes, normal, operators, optimized, per_step, reasons

H, K = 4, 80
STATE, ROWS = f"float[B,{H}]", f"float[T,B,{H}]"
SIGNATURE = f"(int64 n, float[T,B,{K}] x, {STATE} h0, {STATE} c0, bool[T,B,1] m) => ({STATE} hf, {STATE} cf, {ROWS} ys)"
LSTM_STATES = [f"{STATE} h = h0 -> h1 -> hf", f"{STATE} c = c0 -> c1 -> cf", f"{STATE} h1 -> ys"]
WEIGHTS = {
    **{f"W{n}": normal(K, n * H) / 9 for n in (1, 3, 4)},
    **{f"R{n}": normal(H, n * H) / 2 for n in (1, 2, 3, 4)},
    **{f"b{n}": normal(n * H) for n in (1, 3, 4)},
    **{f"{kind}{g}": normal(size, H, seed=ord(g)) / size**0.5 for g in "ifgo" for kind, size in (("W", K), ("R", H))},
    **{f"p{g}": normal(H, seed=ord(g)) for g in "ifo"},
    "joint": normal(4 * H, K + H) / 9,
    "one": np.float32(1),
    "zero": np.float32(0),
    "half": np.float32(0.5),
    "last": np.int64(-1),
    "zr_n": np.array([2 * H, H]),
}
FUSED = "a = MatMul(r, W4) b = Gemm(h, R4, b4) z = Add(a, b) zi, zf, zg, zo = Split<axis = 1>(z)"
JOINT = "xh = Concat<axis = 1>(r, h) z = Gemm<transB = 1>(xh, joint, b4) zo, zg, zi, zf = Split<axis = -1>(z)"
APART = " ".join(f"a{g} = MatMul(r, W{g}) b{g} = MatMul(h, R{g}) z{g} = Sub(b{g}, a{g})" for g in "ifgo")
GATES = "gi = Sigmoid(zi) gf = Sigmoid(zf) go_ = Sigmoid(zo)"
MEMORY = "g = Tanh(zg) u = Mul(c, gf) v = Mul(gi, g) c1 = Add(v, u) t = Tanh(c1)"
UPDATE = f"{MEMORY} h1 = Mul(t, go_)"
PEEPING = "ci = Mul(c, pi) yi = Add(zi, ci) gi = Sigmoid(yi) cp = Mul(pf, c) yf = Add(cp, zf) gf = Sigmoid(yf)"
CLIPPED = " ".join(
    f"s{g} = Mul(z{g[0]}, half) y{g} = Add(s{g}, half) g{g} = Clip(y{g}, zero, one)" for g in ("i", "f", "o_")
)
LSTMS = {
    "fused": f"{FUSED} {GATES} {UPDATE}",
    "concatenated": f"{JOINT} {GATES} {UPDATE}",
    "separate": f"{APART} {GATES} {UPDATE}",
    "hard": f"{FUSED} {CLIPPED} {UPDATE}",
    "coupled": f"{FUSED} gf = Sigmoid(zf) gi = Sub(one, gf) go_ = Sigmoid(zo) {UPDATE}",
    "one sigmoid": f"{FUSED} s = Sigmoid(z) gi, gf, unused, go_ = Split<axis = 1>(s) {UPDATE}",
    "peepholes": f"{FUSED} {PEEPING} {MEMORY} co = Mul(c1, po) yo = Add(zo, co) go_ = Sigmoid(yo) h1 = Mul(go_, t)",
}
GRU_INPUT = "a = Gemm(r, W3, b3) xz, xr, xn = Split<axis = 1>(a)"
GRU_GATES = "yz = Add(xz, hz) z = Sigmoid(yz) yr = Add(hr, xr) reset = Sigmoid(yr)"
RESETS = {
    "after": f"{GRU_INPUT} b = Gemm(h, R3, b3) hr, hz, hn = Split<axis = 1>(b) {GRU_GATES} q = Mul(hn, reset)",
    "before": f"{GRU_INPUT} b = MatMul(h, R2) hz, hr = Split<axis = 1>(b) {GRU_GATES} "
    "e = Mul(reset, h) q = MatMul(e, R1)",
}
BLENDS = {
    "keras": "w = Sub(one, z) u = Mul(w, cand) v = Mul(z, h) new = Add(u, v)",
    "torch": "w = Sub(h, cand) u = Mul(w, z) new = Add(u, cand)",
    "flipped": "w = Sub(cand, h) u = Mul(z, w) new = Add(h, u)",
}


def feeds(dtype=np.float32, spoiler=1):
    for steps, batch in [*((steps, 3) for steps in STEPS), (2, 0)]:
        mask = normal(steps, batch, 1) > 0
        mask[:, :1] = False
        states = {name: normal(batch, H, seed=seed, dtype=dtype) for seed, name in enumerate(("h0", "c0"))}
        x = normal(steps, batch, K, dtype=dtype)
        x[3:4, :2, 0] = spoiler
        yield {"n": np.array(steps), "x": x, "m": mask, **states}


def lstm(body, row="r = Gather(x, i)", **options):
    return loop(SIGNATURE, LSTM_STATES, f"{row} {body}", **options, **WEIGHTS)


def single(body):
    states = [f"{STATE} h = h0 -> h1 -> hf", f"{STATE} h1 -> ys"]
    return loop(SIGNATURE, states, f"r = Gather(x, i) {body}", after="cf = Identity(c0)", **WEIGHTS)


def gru(reset="after", blend="keras", ending="h1 = Identity(new)"):
    return single(f"{RESETS[reset]} yn = Add(xn, q) cand = Tanh(yn) {BLENDS[blend]} {ending}")


def becomes(model, op, count=1, **settings):
    result, _ = optimized(model, [*feeds(), *feeds(spoiler=np.nan)], **settings)
    assert operators(result)[op] == count
    assert not per_step(result)
    return result


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("variant", LSTMS)
def test_lstm(variant, opset):
    becomes(lstm(LSTMS[variant], opset=opset), "LSTM")


@pytest.mark.parametrize("blend", BLENDS)
@pytest.mark.parametrize("reset", RESETS)
def test_gru(reset, blend):
    becomes(gru(reset, blend), "GRU")


def test_rnn_only_where_it_is_wanted():
    model = single("a = MatMul(r, W1) b = Gemm(h, R1, b1) z = Add(a, b) h1 = Relu(z)")
    becomes(model, "RNN", small=True)
    assert "slower" in reasons(optimized(model, feeds())[1], "cells")


def test_projection_written_before_the_loop():
    body = FUSED.replace("MatMul(r, W4)", "Gather<axis = 1>(projected, i)")
    before = "xt = Transpose<perm = [1, 0, 2]>(x) projected = MatMul(xt, W4)"
    becomes(lstm(f"{body} {GATES} {UPDATE}", row="", before=before), "LSTM")


def test_stacked_layers():
    second = (
        "a2 = MatMul(h1, R3) b_2 = MatMul(d, R3) z2, r2, n2 = Split<axis = 1>(a2) z3, r3, n3 = Split<axis = 1>(b_2)"
    )
    second += " z4 = Add(z2, z3) z5 = Sigmoid(z4) r4 = Add(r2, r3) r5 = Sigmoid(r4) n4 = Mul(r5, n3) n5 = Add(n4, n2)"
    second += " n6 = Tanh(n5) w = Sub(d, n6) w2 = Mul(w, z5) d1 = Add(w2, n6)"
    states = [*LSTM_STATES[:2], f"{STATE} d = c0 -> d1 -> df", f"{STATE} d1 -> ys"]
    result = becomes(loop(SIGNATURE, states, f"r = Gather(x, i) {LSTMS['fused']} {second}", **WEIGHTS), "LSTM")
    assert operators(result)["GRU"] == 1


@pytest.mark.parametrize(
    "ending",
    [
        "k = Gather(m, i) h1 = Where(k, new, h)",
        "k = Gather(m, i) h1 = Where(k, h, new)",
        "k = Gather(m, i) f = Cast<to = 1>(k) g = Sub(one, f) s = Mul(g, h) t = Mul(new, f) h1 = Add(s, t)",
    ],
)
def test_masked_gru(ending):
    becomes(gru(ending=ending), "GRU")
    assert per_step(optimized(gru(ending=ending), feeds(), for_kernels=True)[0])


@pytest.mark.parametrize("model", [gru(), lstm(LSTMS["peepholes"])])
def test_a_nan_in_the_first_state_is_kept(model):
    inputs = list(feeds())[:3]
    for feed in inputs:
        feed["h0"][1, 2] = np.nan
    assert not per_step(optimized(model, inputs)[0])


def test_masked_lstm():
    cell = LSTMS["fused"].replace("c1", "c2").replace("h1", "h2")
    becomes(lstm(f"{cell} k = Gather(m, i) h1 = Where(k, h2, h) c1 = Where(k, c2, c)"), "LSTM")


@pytest.mark.parametrize(
    "model",
    [
        lstm(LSTMS["peepholes"].replace("Mul(c1, po)", "Mul(c, po)")),
        lstm(LSTMS["fused"].replace("Add(v, u)", "Sub(v, u)")),
        lstm(LSTMS["fused"].replace("gi = Sigmoid", "gi = Relu")),
        lstm(LSTMS["fused"].replace("h1", "h2") + " k = Gather(m, i) h1 = Where(k, h2, h)"),
        loop(SIGNATURE, [*LSTM_STATES[:2], f"{STATE} c1 -> ys"], f"r = Gather(x, i) {LSTMS['fused']}", **WEIGHTS),
        gru(ending="h1 = Mul(new, half)"),
        gru(ending="k = Gather(m, i) f = Cast<to = 1>(k) s = Mul(f, h) t = Mul(new, f) h1 = Add(s, t)"),
    ],
    ids=["old cell", "minus", "mixed gates", "half masked", "cell stacked", "scaled", "no complement"],
)
def test_near_misses_stay_loops(model):
    result, _ = optimized(model, feeds())
    assert per_step(result)["Tanh"]


def test_float64_has_no_operator():
    weights = {name: array.astype(float) if array.dtype.kind == "f" else array for name, array in WEIGHTS.items()}
    states = [state.replace("float", "double") for state in LSTM_STATES]
    model = loop(SIGNATURE.replace("float", "double"), states, f"r = Gather(x, i) {LSTMS['fused']}", **weights)
    assert "float64" in reasons(optimized(model, feeds(np.float64))[1], "cells")


@pytest.mark.parametrize(("start", "count"), [("h0", 1), ("first_hf", 2)])
def test_two_directions_join_unless_one_needs_the_other(start, count):
    steps = "shape = Shape(x) T = Gather(shape, nought)"
    model = lstm(LSTMS["fused"], before=steps, limit="T", nought=np.int64(0))
    first = [f"first_{name}" for name in model.graph.node[-1].output]
    model.graph.node[-1].output[:] = first
    states = [state.replace("h0", start).replace("ys", "back") for state in LSTM_STATES]
    ending = "flipped = Slice(back, end, far, axis, end) ys = Add(first_ys, flipped)"
    second = loop(SIGNATURE, states, f"j = Sub(last, i) r = Gather(x, j) {LSTMS['separate']}", limit="T", after=ending)
    model.graph.node.extend(second.graph.node)
    bounds = {"end": [-1], "far": [-(2**63)], "axis": [0]}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(v), name) for name, v in bounds.items())
    directions = [
        a.s for node in nodes(becomes(model, "LSTM", count).graph) for a in node.attribute if a.name == "direction"
    ]
    assert directions == [b"bidirectional" if count == 1 else b"reverse"]


@pytest.mark.parametrize(("op", "stacked", "stays"), [("LSTM", "y", False), ("GRU", "h1", False), ("LSTM", "c1", True)])
def test_an_operator_that_is_called_step_by_step(op, stacked, stays):
    call = (
        "Y, Yh, Yc = LSTM<{}>(r3, W, R, , , h3, c3)"
        if op == "LSTM"
        else "Y, Yh = GRU<{}>(r3, W, R, , , h3) Yc = Neg(c3)"
    )
    body = "r = Gather(x, i) r3 = Unsqueeze(r, first) h3 = Unsqueeze(h, first) c3 = Unsqueeze(c, first) "
    body += call.format(f"hidden_size = {H}") + " y = Squeeze(Y, both) h1 = Squeeze(Yh, first) c1 = Squeeze(Yc, first)"
    width = H * (3 + (op == "LSTM"))
    weights = {"W": normal(1, width, K) / 9, "R": normal(1, width, H), "first": [0], "both": [0, 1]}
    model = loop(SIGNATURE, [*LSTM_STATES[:2], f"{STATE} {stacked} -> ys"], body, **weights)
    result, _ = optimized(model, list(feeds())[: len(STEPS)])
    assert (operators(result)[op], per_step(result)[op]) == (1, stays)


@pytest.mark.parametrize("spoiler", [-np.inf, np.inf, 3e38])
@pytest.mark.parametrize("model", [gru(), lstm(LSTMS["fused"])])
def test_an_infinite_frame_gives_the_original_nans(model, spoiler):
    inputs = list(feeds())[:3]
    for feed in inputs:
        feed["x"][1:2, 0] = spoiler
    assert not per_step(optimized(model, inputs)[0])


def test_a_nan_in_the_first_cell_state_spreads_a_step_later():
    inputs = list(feeds())[:3]
    for feed in inputs:
        feed["c0"][1, 2] = np.nan
    assert operators(optimized(lstm(LSTMS["fused"]), inputs)[0])["LSTM"] == 1
