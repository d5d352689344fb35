"""The examples' generated kernels under ASan and UBSan, and as NEON under qemu-user."""

import onnx
import pytest
from kernel_support import EXAMPLES, example_feed
from standalone import run_kernel

from onnxloop.graph.protos import stored_tensors
from onnxloop.kernels.build.targets import AVX2, AVX512, NEON
from onnxloop.kernels.compiler import extract_kernels
from onnxloop.kernels.cpu.source import cpu_source
from onnxloop.passes.journal import Journal, Settings
from support import assert_close, session, usual


@pytest.mark.parametrize("folder", EXAMPLES, ids=lambda folder: folder.name)
@pytest.mark.parametrize("variant", [AVX512, AVX2, NEON], ids=lambda variant: variant.name)
def test_example(folder, variant):
    original = onnx.load(folder / "model.onnx")
    model, programs = extract_kernels(original, Settings(), Journal())
    (call,), source = usual(model).node, cpu_source(programs, variant)
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in stored_tensors(model)}
    for size in (1, 3, 27):
        feed = example_feed(folder, size)
        inputs = [(weights | feed)[name] for name in call.input]
        outputs = run_kernel(source, variant, list(programs).index(call.op_type), inputs, sanitize=variant != NEON)
        assert_close(outputs, session(original).run([name.split("_")[0] for name in call.output], feed))
