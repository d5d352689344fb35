"""onnxloop inside other people's tools."""
