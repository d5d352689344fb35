"""Asks ONNX Runtime whether it can load a model."""

from pathlib import Path


def load_error(model: bytes | Path) -> str | None:
    import onnxruntime  # most commands never ask

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # its errors share no other base
        return str(error)
    return None
