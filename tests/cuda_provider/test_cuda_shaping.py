"""`optimize --device cuda` gives the same results, with loops that stay on the device."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from check_bodies import strays

import onnxloop
from onnxloop.provider.placement import Cost, place
from support import STEPS, loop, normal, operators, optimized, parse, per_step, reasons

MODELS = sorted(Path(__file__).parents[2].glob("models/*/model.onnx"))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.parent.name)
def test_every_body_has_cuda_kernels(path):
    assert strays(onnxloop.optimize(path, device="cuda", check=False).model) == []


def state_loop(body, kind="float", opset=17):
    signature = f"(int64 n, {kind}[2,3] h, float[T,3] x) => ({kind}[2,3] last)"
    return loop(signature, [f"{kind}[2,3] s = h -> t -> last"], body, opset)


def feeds(h):
    return [{"n": np.array(steps), "h": h, "x": normal(9, 3)} for steps in STEPS]


def test_a_counted_loop_without_slices_is_a_scan():
    model = state_loop("t = Sin(s)")
    assert "Scan" not in operators(optimized(model, feeds(normal(2, 3)))[0])
    result, _ = optimized(model, feeds(normal(2, 3)), device="cuda")
    assert [(step.operator, step.cost) for step in place(result)[1:]] == [("Scan", Cost(1, 0, 0))]


def test_a_loop_that_exits_early_copies_only_its_condition():
    body = "r = Gather(x, i) t = Add(s, r) m = ReduceMax<keepdims=0>(t) k = Constant<value=float{3}>() on = Less(m, k)"
    results = [optimized(state_loop(body), feeds(normal(2, 3)), device=device)[0] for device in ("cpu", "cuda")]
    assert [place(result)[1].cost.copies for result in results] == [2, 1]


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        *((f"{op}(s)", 17) for op in ("Tan", "Sinh", "Cosh", "Celu<alpha=2.0>")),
        *((f"{op}(s)", 22) for op in ("Elu", "Elu<alpha=0.5>", "Selu", "ThresholdedRelu<alpha=0.1>")),
        ("Sign(s)", 12),
        ("Mean(s, h, s)", 17),
    ],
)
def test_a_missing_operator_is_spelled_out(node, opset):
    model = state_loop(f"t = {node}", opset=opset)
    values = [normal(2, 3), normal(2, 3) * 1e-4, np.array([[0, np.inf, -np.inf], [np.nan, 0.1, -0.0]], np.float32)]
    values.append(np.array([[89, -89, 88], [-88, 80, 1]], np.float32))
    result, _ = optimized(model, [feeds(h)[1] for h in values], device="cuda")
    assert strays(model) and not strays(result)


@pytest.mark.parametrize(
    ("kind", "body", "opset"),
    [
        ("int32", "a = ArgMax<axis=1>(s) b = Cast<to=6>(a) t = Sub(s, b)", 17),
        ("int32", "a = Sub(s, h) k = Constant<value=int32{-5}>() t = Clip(a, k)", 17),
        ("int32", "a = Sub(h, s) t = Relu(a)", 17),
        ("int32", "k = Constant<value=int64[4]{0,1,0,-1}>() t = Pad(s, k)", 17),
        ("int32", "k = Constant<value=int64[2,1]{1,0}>() t = GatherND(s, k)", 17),
        ("uint8", "a = Mul(s, s) b = Less(a, h) c = Max(a, h) t = Where(b, c, a)", 17),
        ("bool", "k = Constant<value=int64[2]{2,1}>() a = Tile(s, k) b, c = Split(a) t = Xor(c, h)", 17),
    ],
)
def test_a_missing_type_is_widened_exactly(kind, body, opset):
    model = state_loop(body, kind, opset)
    h = np.array([[2**30, 2**30 + 1, 0], [-7, 200, 2**31 - 1]]).astype(kind)
    result, _ = optimized(model, feeds(h), device="cuda")
    assert strays(model) and not strays(result)


def test_one_hot_gets_the_index_types_that_cuda_has():
    operands = "d = Constant<value=int32{3}>() v = Constant<value=float[2]{0,2}>()"
    model = state_loop(f"{operands} a = ArgMax<axis=1, keepdims=0>(s) b = OneHot(a, d, v) t = Sub(s, b)")
    assert strays(model) and not strays(optimized(model, feeds(normal(2, 3)), device="cuda")[0])


def test_what_cannot_be_replaced_is_named():
    result, journal = optimized(state_loop("t = Atan(s)"), feeds(normal(2, 3)), device="cuda")
    assert "no CUDA kernel for Atan" in reasons(journal, "cuda-ops") and per_step(result)["Atan"] == 1


def test_the_cpu_keeps_its_operators():
    assert per_step(optimized(state_loop("t = Tan(s)"), feeds(normal(2, 3)))[0])["Tan"] == 1


def recurrent(op, attributes, direction="forward", lengths=False, peepholes=False, start=True):
    sides, gates = 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    weights = {"w": normal(sides, gates * 4, 3), "r": normal(sides, gates * 4, 4) / 2, "b": normal(sides, gates * 8)}
    inputs = ["x", "w", "r", "b" * start, "n" * lengths, *["h" * start] * (1 + (op == "LSTM")), *["p"] * peepholes]
    lasts = ["yh", "yc"][: 1 + (op == "LSTM")]
    text = f"""g (float[T,B,3] x, float[{sides},B,4] h, int32[B] n)
        => (float[T,{sides},B,4] y, {", ".join(f"float[{sides},B,4] {name}" for name in lasts)}) {{
        y, {", ".join(lasts)} = {op}<hidden_size=4, direction="{direction}" {attributes}>(x, w, r) }}"""
    model = parse(text, **weights, p=normal(sides, 12))
    model.graph.node[0].input[:] = inputs
    return model, [
        {"x": normal(steps, 3, 3), "h": normal(sides, 3, 4), "n": np.array([steps, 0, steps // 2], np.int32)}
        for steps in STEPS[op != "RNN" :]  # at 0 steps, ONNX Runtime's GRU aborts and its LSTM leaves Y_c unwritten
    ]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "activations", "attributes", "options"),
    [
        ("LSTM", [], "", {"peepholes": True}),
        ("LSTM", [], "", {"peepholes": True, "lengths": True}),
        ("LSTM", ["HardSigmoid", "Tanh", "Tanh"], "", {"start": False}),
        ("LSTM", ["HardSigmoid", "Elu", "Softsign"], ", activation_alpha=[0.3, 0.7], activation_beta=[0.4]", {}),
        ("GRU", [], "", {}),
        ("GRU", ["Sigmoid", "Relu"], ", linear_before_reset=1", {"lengths": True}),
        ("RNN", ["Relu"], "", {}),
    ],
)
def test_a_cell_that_cudnn_lacks_becomes_a_scan(op, activations, attributes, options, direction):
    if activations:
        attributes += f", activations={activations * (1 + (direction == 'bidirectional'))}".replace("'", '"')
    model, cases = recurrent(op, attributes, direction, **options)
    result, _ = optimized(model, cases, device="cuda")
    assert strays(model) and not strays(result)
    assert operators(result)["Scan"] and not operators(result)["Loop"]


def test_a_cell_that_cudnn_takes_stays_or_is_recognized():
    model, cases = recurrent("GRU", ", linear_before_reset=1")
    assert operators(optimized(model, cases, device="cuda")[0]) == {"GRU": 1}
    body = "row = Gather(x, i) a = MatMul(row, w) b = MatMul(s, w) c = Add(a, b) t = {}(c)"
    signature = "(int64 n, float[2,3] h, float[T,2,3] x) => (float[2,3] last)"
    cases = [{"n": np.array(steps), "h": normal(2, 3), "x": normal(9, 2, 3)} for steps in STEPS]
    for activation, count in (("Tanh", 1), ("Relu", 0)):
        model = loop(signature, ["float[2,3] s = h -> t -> last"], body.format(activation), w=normal(3, 3))
        assert operators(optimized(model, cases, device="cuda")[0])["RNN"] == count


def test_an_empty_last_input_is_dropped_and_a_clip_is_named():
    model, cases = recurrent("LSTM", "")
    model.graph.node[0].input.append("")
    assert strays(model) and not strays(optimized(model, cases, device="cuda")[0])
    model, cases = recurrent("LSTM", ", clip=1.0")
    assert "cuDNN has no LSTM with clip" in reasons(optimized(model, cases, device="cuda")[1], "cuda-cells")


def test_inspect_predicts_before_and_after(capsys):
    from onnxloop.report import json_view, terminal

    model = state_loop("r = Gather(x, i) a = Add(s, r) t = Tan(a)")
    result = onnxloop.inspect(model, device="cuda", portable=True)
    assert result.placement[1].cost.synchronizations == 3
    assert result.remaining_placement[1].cost == Cost(4, 0, 0)
    terminal.show(result)
    json_view.show(result)
    printed = capsys.readouterr().out
    assert "each step of Scan" in printed and '"reason": "there is no CUDA kernel for Tan"' in printed
    assert onnxloop.inspect(model, portable=True).placement == []


def test_the_check_says_where_it_ran():
    result = onnxloop.optimize(onnx.load(MODELS[0]), device="cuda")
    assert result.check.status == "passed" and "the check ran on the CPU provider" in result.check.notes
    with pytest.raises(onnxloop.OnnxloopError, match="--device: there is no 'gpu'"):
        onnxloop.optimize(MODELS[0], device="gpu")
