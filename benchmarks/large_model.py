"""Peak memory of each command on a model whose weights lie in a side file, as a share of those weights.

    python benchmarks/large_model.py [--gigabytes 2.25] [--folder DIR]

The peak is the sum of the resident memory of the command and its children, mapped files included. Linux only.
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

MOST_SHARE = 1.5
WIDTH, STATE = 2048, 32
COMMANDS = ("convert", "optimize --no-check", "compile --no-check", "optimize", "compile")


def write_model(folder: Path, layers: int, width: int = WIDTH, in_loop: bool = False) -> Path:
    """Dense layers before a small recurrence, or inside its step. Of many layers, every other transposes its weight."""
    transposes = layers > 2  # else the model itself would copy half of its weights at once
    dense = " ".join(
        f"v{k} = Transpose(w{k}) p{k} = MatMul(a{k}, v{k}) a{k + 1} = Tanh(p{k})"
        if transposes and k % 2
        else f"p{k} = MatMul(a{k}, w{k}) a{k + 1} = Tanh(p{k})"
        for k in range(layers)
    )
    before = "" if in_loop else f"a0 = Identity(x) {dense}"
    step = f"row = Gather(x, i) up = MatMul(s, widen) a0 = Add(row, up) {dense} top = Identity(a{layers})"
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        large (float[T,{width}] x, float[{STATE}] h0) => (float[{STATE}] h, float[T,{STATE}] hs) <int64 zero = {{0}}> {{
            {before} shape = Shape(x) n = Gather(shape, zero)
            h, hs = Loop(n, "", h0) <body = step (int64 i, bool c, float[{STATE}] s) => (bool d, float[{STATE}] t,
                                                                                       float[{STATE}] o) {{
                d = Identity(c) {step if in_loop else f"top = Gather(a{layers}, i)"}
                down = MatMul(top, narrow) again = MatMul(s, recur) sum = Add(down, again) t = Tanh(sum) o = Neg(t)
            }}>
        }}""")
    shapes = {"narrow": (width, STATE), "widen": (STATE, width), "recur": (STATE, STATE)}
    shapes |= {f"w{k}": (width, width) for k in range(layers)}
    random = np.random.default_rng(0)
    with (folder / "weights.bin").open("wb") as stream:
        for name, shape in shapes.items():
            values = (random.random(shape, np.float32) - 0.5) * np.float32(3 / shape[0] ** 0.5)
            tensor = model.graph.initializer.add(name=name, data_type=TensorProto.FLOAT, dims=shape)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": "weights.bin", "offset": stream.tell(), "length": values.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            values.tofile(stream)
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


def resident_bytes(process: int) -> int:
    total = 0
    with suppress(OSError):
        folder = Path(f"/proc/{process}")
        total += int((folder / "statm").read_text().split()[1]) * 4096
        for children in folder.glob("task/*/children"):
            total += sum(resident_bytes(int(child)) for child in children.read_text().split())
    return total


def peak_of(command: list[str]) -> tuple[int, str]:
    """The peak in bytes, and what the command printed."""
    with tempfile.TemporaryFile("w+") as log:
        process, peak = subprocess.Popen(command, stdout=log, stderr=log), 0
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.005)
        log.seek(0)
        if process.returncode:
            raise RuntimeError(log.read())
        return peak, log.read()


def fingerprint(path: Path) -> tuple[bytes, int, int]:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest(), path.stat().st_mtime_ns, path.stat().st_ctime_ns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.25)
    parser.add_argument("--folder", help="where to put the model and its copy")
    options, worst = parser.parse_args(), 0.0
    print("| Weights | Command | Peak | Share of the weights | Seconds | Checked |\n|---|---|---|---|---|---|")
    for place, width in (("before the loop", WIDTH), ("in the loop", WIDTH), ("in two tensors", 0)):
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            elements = int(options.gigabytes * 2**30) // 4
            width = width or int((elements / 2) ** 0.5)
            model = write_model(Path(scratch), round(elements / width**2), width, place == "in the loop")
            sources = {path: fingerprint(path) for path in Path(scratch).iterdir()}
            weights = model.with_name("weights.bin").stat().st_size
            for command in COMMANDS:
                start, arguments = time.perf_counter(), [*command.split(), str(model), "-o", f"{scratch}/out.onnx"]
                peak, text = peak_of([sys.executable, "-m", "onnxloop", *arguments])
                seconds, worst = time.perf_counter() - start, max(worst, peak / weights)
                cells = [f"{weights / 1e9:.2f} GB {place}", f"`{command}`", f"{peak / 1e9:.2f} GB"]
                cells += [f"{peak / weights:.2f}", f"{seconds:.1f}", "yes" if "same results" in text else "no"]
                print(f"| {' | '.join(cells)} |", flush=True)
            assert sources == {path: fingerprint(path) for path in sources}, "the input's files changed"
    sys.exit(worst > MOST_SHARE)


if __name__ == "__main__":
    main()
