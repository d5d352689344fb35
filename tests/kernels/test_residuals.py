"""Layers share their kernels although each adds a size to a broadcast."""

import pytest
from kernel_support import compiled, programs_of

from onnxloop.kernels.cost import CostModel
from support import normal, operators, parse

WIDTH = 192
LAYER = """
    shape{n} = Shape(h{n}) rows{n} = Reshape(h{n}, flat) p{n} = MatMul(rows{n}, w{n}) q{n} = Reshape(p{n}, shape{n})
    s{n} = Mul(q{n}, {gate}) t{n} = Tanh(s{n}) u{n} = Mul(t{n}, t{n}) o{n} = MatMul(u{n}, w{n})
    r{n} = Add(h{n}, o{n}) a{n} = Sin(r{n}) b{n} = Mul(a{n}, r{n}) h{next} = Add(a{n}, b{n})"""


@pytest.fixture(autouse=True)
def from_memory(monkeypatch):
    monkeypatch.setattr(CostModel, "comes_from_memory", lambda *_: True)


def stack(layers, gates):
    inputs = "".join(f", float[B{n},1,{WIDTH}] gate{n}" for n in range(gates))
    body = "".join(LAYER.format(n=n, next=n + 1, gate=f"gate{n % gates}") for n in range(layers))
    weights = {f"w{n}": (normal(WIDTH, WIDTH, seed=n) / WIDTH).astype("f2").astype("f") for n in range(layers)}
    text = f"g (float[B,T,{WIDTH}] h0{inputs}) => (float[?,?,{WIDTH}] h{layers}) {{ {body} }}"
    return parse(text, flat=[-1, WIDTH], **weights)


def test_more_layers_need_no_more_kernels():
    few, many = (programs_of(stack(layers, layers))[0] for layers in (4, 9))
    assert len(many) == len(few)
    assert max(len(program.inputs) for program in many) == max(len(program.inputs) for program in few)


def test_any_layer_may_still_broadcast(tmp_path):
    feeds = [
        {"h0": normal(first, steps, WIDTH)} | {f"gate{n}": normal(rows, 1, WIDTH) for n, rows in enumerate(gates)}
        for first, *gates in [(3, 3, 3, 3, 3), (1, 1, 1, 3, 1), (3, 1, 3, 1, 1)]
        for steps in (1, 5)
    ]
    compiled(stack(4, 4), feeds, tmp_path, whole=False, cuda=False)


def test_sizes_that_do_not_grow_keep_the_residual_in_a_kernel(tmp_path):
    feeds = [{"h0": normal(1, steps, WIDTH), "gate0": normal(3, 1, WIDTH)} for steps in (1, 5)]
    assert not operators(compiled(stack(4, 1), feeds, tmp_path, whole=False, cuda=False))["Add"]
