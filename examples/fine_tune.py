"""Fine-tune the cell of `models/min_gru` with ONNX Runtime and NumPy alone: it learns to smooth its input.

onnxloop grad models/min_gru/model.onnx -o train.onnx --feed-weights \\
    --wrt gate.weight,gate.bias,candidate.weight,candidate.bias
python examples/fine_tune.py train.onnx tuned.npz
"""

import sys

import numpy as np
import onnx
import onnxruntime

STEPS, RATE = 60, 0.02


def batch(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Noise, and its exponential moving average."""
    x = random.standard_normal((8, 24, 64), np.float32)
    lag = np.subtract.outer(np.arange(24), np.arange(24))
    return x, np.tril(0.2 * 0.8**lag).astype(np.float32) @ x


def main(model_path: str, weights_path: str) -> None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it would warn that weights which can be fed are not constants
    session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
    stored = {tensor.name: tensor for tensor in onnx.load(model_path).graph.initializer}
    weights = {w.name: onnx.numpy_helper.to_array(stored[w.name]) for w in session.get_overridable_initializers()}
    squares = dict.fromkeys(weights, 0.0)
    random = np.random.default_rng(0)
    for step in range(STEPS):
        x, target = batch(random)
        feed = {"x": x, "y.grad": np.zeros_like(target), "state.grad": np.zeros((len(x), 192), np.float32), **weights}
        (y,) = session.run(["y"], feed)
        feed["y.grad"] = 2 * (y - target) / y.size  # of the mean squared error
        gradients = session.run([f"{name}.grad" for name in weights], feed)
        for name, gradient in zip(weights, gradients, strict=True):  # Adagrad
            squares[name] += gradient**2
            weights[name] = weights[name] - RATE * gradient / np.sqrt(squares[name] + 1e-12)
        if step % 10 == 0 or step == STEPS - 1:
            print(f"step {step}: loss {np.mean((y - target) ** 2):.4f}")
    np.savez(weights_path, **weights)


if __name__ == "__main__":
    main(*sys.argv[1:])
