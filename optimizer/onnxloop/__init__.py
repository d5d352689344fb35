"""The loop compiler for ONNX."""
