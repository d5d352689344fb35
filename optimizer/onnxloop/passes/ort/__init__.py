"""What only serves ONNX Runtime's own operators and providers."""
