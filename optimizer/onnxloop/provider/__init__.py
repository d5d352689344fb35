"""What ONNX Runtime's CUDA provider does with a model, told without a GPU."""
