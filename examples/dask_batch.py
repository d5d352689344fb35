"""Batch inference on Dask: compile once, send the model to each worker once, and map it over files.

    python examples/dask_batch.py MODEL INPUT_FOLDER OUTPUT_FOLDER [--scheduler ADDRESS]

Each .npz file in INPUT_FOLDER holds the inputs of one run, by name. The workers must see both folders.
"""

import argparse
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin, get_worker

import onnxloop


class Model(WorkerPlugin):
    """A plugin also reaches the workers that join or restart later, and is never spilled to disk."""

    name = "onnxloop-model"

    def __init__(self, prepared: onnxloop.Prepared) -> None:
        self.prepared = prepared


def infer(source: Path, target: Path) -> Path:
    model = get_worker().plugins[Model.name].prepared
    with np.load(source) as feed:
        outputs = model(dict(feed))
    np.savez(target, **dict(zip(model.outputs, outputs, strict=True)))
    return target


def infer_folder(client: Client, model: Path, inputs: Path, outputs: Path) -> list[Path]:
    # Dask has a thread for each core already.
    client.register_plugin(Model(onnxloop.prepare(model, device="cpu", threads=1)))
    outputs.mkdir(parents=True, exist_ok=True)
    sources = sorted(inputs.resolve().glob("*.npz"))
    targets = [outputs.resolve() / source.name for source in sources]
    return client.gather(client.map(infer, sources, targets, pure=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "inputs", "outputs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--scheduler", help="a running scheduler; by default a cluster is started on this machine")
    arguments = parser.parse_args()
    if arguments.inputs.resolve() == arguments.outputs.resolve():
        parser.error("the outputs would overwrite the inputs")
    cluster = arguments.scheduler or LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with Client(cluster) as client:
        written = infer_folder(client, arguments.model, arguments.inputs, arguments.outputs)
    print(f"Wrote {len(written)} files to {arguments.outputs}")


if __name__ == "__main__":
    main()
