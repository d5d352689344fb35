"""Time forward plus backward, for inputs and weights: `grad` then `compile`, against `jax.jit` of the ports' VJP.

python benchmarks/gradients.py FOLDER_OF_WORKLOADS [--size usual] [--names lstm_cell ...]

JAX takes its weights as arguments. We are timed both so (`--feed-weights`) and with the weights in the model.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from folders import SIZES, workload_inputs
from measure import Run, contest, machine, markdown, ratio_text, use_one_core

import onnxloop
from onnxloop.gradient import differentiate
from onnxloop.runtime.session import Feed, Program, open_session

NAMES = ["lstm_cell", "layernorm_lstm", "mamba_block", "rwkv_wkv", "neural_ode"]
OURS = {"weights in the model": False, "weights fed": True}


def jax_runs(name: str, feed: Feed, weights: Feed, seeds: Feed) -> dict[str, Run]:
    import jax
    import jax_ports

    def both(unroll: int, inputs: list, weights: Feed, seeds: tuple) -> list:
        scan = partial(jax.lax.scan, unroll=unroll)
        outputs, pull = jax.vjp(lambda xs, w: getattr(jax_ports, name)(w, scan, *xs), inputs, weights)
        of_inputs, of_weights = pull(seeds)
        return [*outputs, *of_inputs, *(of_weights[key] for key in order)]

    order, arguments = list(weights), jax.device_put((list(feed.values()), weights, tuple(seeds.values())))
    compiled = {unroll: jax.jit(partial(both, unroll)).lower(*arguments).compile() for unroll in (1, 4)}
    return {f"JAX {n}": lambda run=run: jax.block_until_ready(run(*arguments)) for n, run in compiled.items()}


def measure(folder: Path, size: str, scratch: Path) -> list[float]:
    """Milliseconds of JAX at its better unroll factor, then of each of ours. All results have to agree."""
    model, feed = onnx.load(folder / "model.onnx"), workload_inputs(folder, size)
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    outputs, random = open_session(Program(folder / "model.onnx")).run(None, feed), np.random.default_rng(1)
    pairs = zip(model.graph.output, outputs, strict=True)
    seeds = {f"{info.name}.grad": random.standard_normal(output.shape, np.float32) for info, output in pairs}
    runs = jax_runs(folder.name, feed, weights, seeds)
    peers = list(runs)
    for label, fed in OURS.items():
        gradient = differentiate(model, [*feed, *weights], feed_weights=fed)
        result = onnxloop.compile(gradient, scratch / f"{folder.name}_{fed}.onnx", check=False)
        session = open_session(Program(result.output, result.library_path))
        runs[label] = partial(session.run, None, feed | seeds | (weights if fed else {}))
    outcomes = contest(runs)
    if failures := {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, str)}:
        raise SystemExit(f"{folder.name}: {failures}")
    return [min(float(outcomes[peer]) for peer in peers), *(float(outcomes[label]) for label in OURS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=SIZES, default="usual")
    parser.add_argument("--names", nargs="+", default=NAMES)
    args = parser.parse_args()
    use_one_core()
    with tempfile.TemporaryDirectory() as scratch:
        times = {name: measure(args.folder / name, args.size, Path(scratch)) for name in args.names}
    rows = [
        [name, f"{peer:.2f} ms", *(f"{time:.2f} ms, {ratio_text(peer / time)}" for time in ours)]
        for name, (peer, *ours) in times.items()
    ]
    columns = zip(*([peer / time for time in ours] for peer, *ours in times.values()), strict=True)
    rows.append(["geometric mean", "", *(ratio_text(statistics.geometric_mean(column)) for column in columns)])
    print(f"{machine('jax')}\n\n{markdown(['', 'JAX', *OURS], rows)}")


if __name__ == "__main__":
    main()
