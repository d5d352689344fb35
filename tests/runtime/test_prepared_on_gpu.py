"""The repository's models under the CUDA provider, on a real GPU."""

from pathlib import Path

import pytest

import onnxloop
from onnxloop.runtime.devices import require_cuda
from support import assert_close, normal, parse

pytestmark = pytest.mark.gpu
MODELS = sorted(Path(__file__).parents[2].glob("models/*/model.onnx"))


@pytest.fixture(autouse=True)
def cuda():
    try:
        require_cuda()
    except onnxloop.OnnxloopError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.parent.name)
def test_optimized_and_compiled_models_match_the_original(path):
    portable = onnxloop.optimize(path, device="cuda").model
    for result in (onnxloop.run(portable, against=path, device="cuda"), onnxloop.run(path, device="cuda")):
        assert result.check.status == "passed", result.check.reason


def test_a_replayed_stream_matches_the_cpu():
    text = "g (float[2,64] x, float[2,64] h) => (float[2,64] y, float[2,64] h2)"
    step = parse(text + "{ a = MatMul(h, w) b = Add(a, x) h2 = Tanh(b) y = Neg(h2) }", w=normal(64, 64) / 16)
    models = [onnxloop.prepare(step, device=device) for device in ("cuda", "cpu")]
    streams = [model.stream({"h": "h2"}, {"h": normal(2, 64)}) for model in models]
    for x in normal(8, 2, 64):
        assert_close(*(stream({"x": x}) for stream in streams))
    assert models[0].replays
