"""Export the example models as their authors would, from scripted PyTorch loops. Their weights are random.

pip install torch==2.13.0 onnx
python models/export.py [NAME...]
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional


class MinGru(nn.Module):
    """minGRU: a GRU whose gates read only the input, so that the recurrence is linear"""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.candidate, self.project = nn.Linear(64, 192), nn.Linear(64, 192), nn.Linear(192, 64)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.zeros(x.size(0), 192)
        states = []
        for t in range(x.size(1)):
            gate = torch.sigmoid(self.gate(x[:, t]))
            state = (1 - gate) * state + gate * self.candidate(x[:, t])
            states.append(state)
        return self.project(torch.stack(states, 1)), state


class SLstm(nn.Module):
    """sLSTM: an LSTM with exponential gates, a normalizer and a stabilizer"""

    def __init__(self) -> None:
        super().__init__()
        self.from_input, self.from_state = nn.Linear(48, 400), nn.Linear(100, 400, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.zeros(x.size(1), 100)
        cell, normalizer, stabilizer = torch.zeros_like(hidden), torch.ones_like(hidden), torch.zeros_like(hidden)
        outputs = []
        for t in range(x.size(0)):
            z, i, f, o = (self.from_input(x[t]) + self.from_state(hidden)).chunk(4, 1)
            kept = functional.logsigmoid(f) + stabilizer
            stabilizer = torch.maximum(kept, i)
            write, keep = torch.exp(i - stabilizer), torch.exp(kept - stabilizer)
            cell = keep * cell + write * torch.tanh(z)
            normalizer = keep * normalizer + write
            hidden = torch.sigmoid(o) * cell / normalizer
            outputs.append(hidden)
        return torch.stack(outputs)


class IirBank(nn.Module):
    """a bank of 24 two-pole resonators and their smoothed energies, sample by sample"""

    def __init__(self) -> None:
        super().__init__()
        radius, angle = torch.linspace(0.98, 0.9, 24), torch.linspace(0.1, 2.8, 24)
        self.register_buffer("gain", 1 - radius)
        self.register_buffer("first", 2 * radius * torch.cos(angle))
        self.register_buffer("second", -(radius**2))

    def forward(self, audio: Tensor) -> Tensor:
        last = torch.zeros(audio.size(0), 24)
        before_last, energy = torch.zeros_like(last), torch.zeros_like(last)
        energies = []
        for t in range(audio.size(1)):
            band = self.gain * audio[:, t].unsqueeze(1) + self.first * last + self.second * before_last
            before_last, last = last, band
            energy = 0.95 * energy + 0.05 * band * band
            energies.append(energy)
        return torch.stack(energies, 2)


class HmmForward(nn.Module):
    """the forward pass of a hidden Markov model with 20 Gaussian states, in the log domain"""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("transitions", torch.randn(20, 20).log_softmax(1))
        self.register_buffer("prior", torch.randn(20).log_softmax(0))
        self.register_buffer("means", torch.randn(20, 13))

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        alpha = self.prior + torch.zeros(frames.size(1), 20)
        beliefs = []
        for t in range(frames.size(0)):
            emission = -0.05 * ((frames[t].unsqueeze(1) - self.means) ** 2).sum(2)
            alpha = torch.logsumexp(alpha.unsqueeze(2) + self.transitions, 1) + emission
            beliefs.append(alpha.softmax(1))
        return torch.stack(beliefs), torch.logsumexp(alpha, 1)


class Retention(nn.Module):
    """RetNet's retention in its recurrent form: four heads, each with a matrix state and its own decay"""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.project = nn.Linear(96, 288, bias=False), nn.Linear(96, 96)
        self.register_buffer("decay", (1 - 2 ** (-5.0 - torch.arange(4))).view(4, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        batch = x.size(0)
        q, k, v = self.qkv(x).view(batch, -1, 3, 4, 24).unbind(2)
        state = torch.zeros(batch, 4, 24, 24)
        outputs = []
        for t in range(x.size(1)):
            state = self.decay * state + k[:, t].unsqueeze(3) * v[:, t].unsqueeze(2)
            outputs.append((q[:, t].unsqueeze(2) @ state).reshape(batch, 96))
        return self.project(functional.layer_norm(torch.stack(outputs, 1), [96]))


class KeplerNewton(nn.Module):
    """Newton's method for Kepler's equation on many orbits, until all have converged"""

    def forward(self, mean_anomaly: Tensor, eccentricity: Tensor) -> Tensor:
        anomaly = torch.full_like(mean_anomaly, 3.14159)
        error = torch.ones(())
        steps = 0
        while bool(error > 1e-4) and steps < 50:
            residual = anomaly - eccentricity * torch.sin(anomaly) - mean_anomaly
            anomaly = anomaly - residual / (1 - eccentricity * torch.cos(anomaly))
            error = residual.abs().max()
            steps += 1
        return anomaly


def normal(*shape: int | str) -> dict:
    return {"shape": shape, "dist": "normal"}


def uniform(low: float, high: float, *shape: int | str) -> dict:
    return {"shape": shape, "dist": "uniform", "low": low, "high": high}


@dataclass
class Recipe:
    module: type[nn.Module]
    inputs: dict[str, dict]
    outputs: list[str]
    sizes: list[dict[str, int]]  # small, usual, large


def lengths_and_batches(*pairs: tuple[int, int]) -> list[dict[str, int]]:
    return [{"T": length, "B": batch} for length, batch in pairs]


USUAL_SIZES = lengths_and_batches((16, 1), (256, 1), (512, 8))
RECIPES = {
    "min_gru": Recipe(MinGru, {"x": normal("B", "T", 64)}, ["y", "state"], USUAL_SIZES),
    "slstm": Recipe(SLstm, {"x": normal("T", "B", 48)}, ["y"], USUAL_SIZES),
    "iir_bank": Recipe(
        IirBank, {"audio": normal("B", "T")}, ["energies"], lengths_and_batches((64, 1), (2048, 1), (8192, 4))
    ),
    "hmm_forward": Recipe(HmmForward, {"frames": normal("T", "B", 13)}, ["beliefs", "likelihood"], USUAL_SIZES),
    "retention": Recipe(Retention, {"x": normal("B", "T", 96)}, ["y"], USUAL_SIZES),
    "kepler_newton": Recipe(
        KeplerNewton,
        {"mean_anomaly": uniform(0.1, 6.2, "N"), "eccentricity": uniform(0, 0.9, "N")},
        ["anomaly"],
        [{"N": 16}, {"N": 4096}, {"N": 262144}],
    ),
}


def export(name: str, recipe: Recipe) -> None:
    torch.manual_seed(0)
    folder = Path(__file__).parent / name
    folder.mkdir(exist_ok=True)
    shapes = {key: spec["shape"] for key, spec in recipe.inputs.items()}
    torch.onnx.export(
        torch.jit.script(recipe.module().eval()),
        tuple(torch.rand([recipe.sizes[0].get(dim, dim) for dim in shape]) for shape in shapes.values()),
        folder / "model.onnx",
        input_names=list(shapes),
        output_names=recipe.outputs,
        dynamic_axes={key: {i: d for i, d in enumerate(shape) if isinstance(d, str)} for key, shape in shapes.items()},
        opset_version=17,
        dynamo=False,
    )
    onnx.checker.check_model(folder / "model.onnx")
    workload = {
        "about": recipe.module.__doc__,
        "made_with": f"torch {torch.__version__.partition('+')[0]} (script)",
        "inputs": recipe.inputs,
        "sizes": dict(zip(("small", "usual", "large"), recipe.sizes, strict=True)),
    }
    (folder / "workload.json").write_text(json.dumps(workload, indent=1) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or RECIPES:
        export(name, RECIPES[name])
