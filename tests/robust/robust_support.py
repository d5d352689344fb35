"""A small recurrence, in one file or with a side file, and the command as a process."""

import subprocess
import sys

import onnx

from support import loop, normal

COMMAND = [sys.executable, "-m", "onnxloop"]


def recurrence(seed=0):
    return loop(
        "(float[T,32] x, float[32] h0) => (float[32] h, float[T,32] hs)",
        ["float[32] s = h0 -> t -> h", "float[32] t -> hs"],
        "row = Gather(x, i) p = MatMul(row, u) q = MatMul(s, w) sum = Mul(p, q) t = Sin(sum)",
        before="shape = Shape(x) zero = Constant<value_int = 0>() n = Gather(shape, zero)",
        u=normal(32, 32, seed=seed + 1) / 8,
        w=normal(32, 32, seed=seed) / 8,
    )


def with_side_file(folder, location="weights.bin", seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(recurrence(seed), folder / "in.onnx", save_as_external_data=True, location=location)
    return folder / "in.onnx"


def set_entry(path, key, value):
    """Change where the model says that its weights are."""
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == key).value = str(value)
    path.write_bytes(model.SerializeToString())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
