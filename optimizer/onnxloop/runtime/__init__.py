"""Running models in ONNX Runtime: sessions, devices and prepared models."""
