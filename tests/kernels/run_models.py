"""`python run_models.py FEED.npz ORIGINAL MODEL[=LIBRARY]...` prints what keeps a model from agreeing with ORIGINAL.

It needs only NumPy and ONNX Runtime, so it runs beside releases that onnxloop itself cannot be installed with.
"""

import sys

import numpy as np
import onnxruntime as ort

LEVELS = (ort.GraphOptimizationLevel.ORT_ENABLE_ALL, ort.GraphOptimizationLevel.ORT_DISABLE_ALL)


def outputs_of(feed, level, model, library=""):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level, options.log_severity_level = 1, level, 4
    if library:
        options.register_custom_ops_library(library)
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, feed)


if __name__ == "__main__":
    feed, original, *others = dict(np.load(sys.argv[1])), *sys.argv[2:]
    for level in LEVELS:
        expected = outputs_of(feed, level, original)
        for other in others:
            try:
                for got, wanted in zip(outputs_of(feed, level, *other.split("=")), expected, strict=True):
                    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
            except Exception as error:
                print(f"{other} on ONNX Runtime {ort.__version__} with {level.name}: {error}")
