"""Running models in ONNX Runtime: in a child process, on generated inputs, against the original."""
