"""Times every command, as a whole process, and every API call, on small and large inputs.

    python benchmarks/width.py [--only TEXT] [SOURCE ...]

Each SOURCE, such as a TensorFlow or Paddle model, is also converted and optimized. The kernel cache starts empty.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from large_model import write_model

import onnxloop

SMALL = Path(__file__).parents[1] / "models" / "slstm" / "model.onnx"
HEADER = '<ir_version: 9, opset_import: ["": 18]>'
CALLS = 1000
Row = tuple[str, str, Callable[[], object]]


def with_weights(text: str, names: list[str]) -> onnx.ModelProto:
    model, random = onnx.parser.parse_model(HEADER + text), np.random.default_rng(0)
    weights = {name: (random.standard_normal((16, 16)) / 5).astype(np.float32) for name in names}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def irregular(nodes: int) -> onnx.ModelProto:
    """No loop, and nothing that repeats."""
    random, lines = np.random.default_rng(0), []
    for k in range(nodes):
        op = random.choice(["Tanh", "Sigmoid", "Add", "Mul", "Sub", "MatMul"])
        other = {"Tanh": "", "Sigmoid": "", "MatMul": ", w"}.get(op, f", v{max(0, k - random.integers(8))}")
        lines.append(f"v{k + 1} = {op}(v{k}{other})")
    return with_weights(f"g (float[B,16] v0) => (float[B,16] v{nodes}) {{ {' '.join(lines)} }}", ["w"])


def unrolled(steps: int) -> onnx.ModelProto:
    lines = (
        f"i{k} = Constant<value_int = {k}>() r{k} = Gather(x, i{k}) p{k} = MatMul(h{k}, w) s{k} = Mul(p{k}, r{k})"
        f" h{k + 1} = Cos(s{k})"
        for k in range(steps)
    )
    signature = f"(float[{steps},B,16] x, float[B,16] h0) => (float[B,16] h{steps})"
    return with_weights(f"g {signature} {{ {' '.join(lines)} }}", ["w"])


def stacked_loops(count: int) -> onnx.ModelProto:
    lines = (
        f"""h{k}, x{k + 1} = Scan(start, x{k}) <num_scan_inputs = 1,
            body = b (float[B,16] s, float[B,16] r) => (float[B,16] t, float[B,16] o) {{
                p = MatMul(s, w{k}) q = Sub(p, r) t = Softsign(q) o = Add(t, r) }}>"""
        for k in range(count)
    )
    signature = f"(float[T,B,16] x0, float[B,16] start) => (float[T,B,16] x{count})"
    return with_weights(f"g {signature} {{ {' '.join(lines)} }}", [f"w{k}" for k in range(count)])


def inputs(folder: Path) -> dict[str, Path]:
    models = {"20,000 nodes": irregular(20_000), "2,000 unrolled steps": unrolled(2000), "50 loops": stacked_loops(50)}
    paths = {name: folder / f"{number}.onnx" for number, name in enumerate(models)}
    for name, model in models.items():
        onnx.save(model, paths[name])
    return {"small": SMALL, **paths, "200 MB of weights": write_model(folder, layers=12)}


def command(*arguments: object) -> None:
    done = subprocess.run([sys.executable, "-m", "onnxloop", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise onnxloop.OnnxloopError(done.stderr.splitlines()[-1])


def command_rows(name: str, model: Path, folder: Path) -> Iterator[Row]:
    first = onnx.load(model, load_external_data=False).graph.input[0].name
    out = ["-o", folder / "out.onnx"]
    for label, options in {
        "convert": out,
        "optimize --no-check": out,
        "optimize": out,
        "compile": out,
        "compile --json": out,  # its kernels are in the cache now
        "inspect": [],
        "inspect --html": [folder / "report.html"],
        "run": [],
        "wrap --slice": [first, *out],
        "grad --wrt": [first, *out],
        "triton": ["-o", folder / "repository" / "model"],
    }.items():
        yield f"onnxloop {label}", name, partial(command, *label.split(), *options, model)


def call_rows(name: str, path: Path) -> Iterator[Row]:
    """Start-up is paid already, and the model is in memory."""
    model = onnx.load(path)
    first = model.graph.input[0].name
    for verb in (onnxloop.convert, onnxloop.optimize, onnxloop.compile, onnxloop.inspect, onnxloop.prepare):
        yield f"{verb.__name__}()", name, partial(verb, model)
    yield "run()", name, partial(onnxloop.run, model)
    yield "wrap()", name, partial(onnxloop.wrap, model, slice=first)
    yield "grad()", name, partial(onnxloop.grad, model, wrt=first)
    yield "optimize_graph()", name, partial(onnxloop.optimize_graph, gs.import_onnx(model))


def prepared_rows() -> Iterator[Row]:
    step = with_weights("g (float[16] x, float[16] h) => (float[16] y) { p = MatMul(h, w) y = Add(p, x) }", ["w"])
    prepared, zeros = onnxloop.prepare(step), np.zeros(16, np.float32)
    stream = prepared.stream({"h": "y"}, {"h": zeros})
    yield f"{CALLS} calls of Prepared", "one step", lambda: [prepared({"x": zeros, "h": zeros}) for _ in range(CALLS)]
    yield f"{CALLS} calls of Stream", "one step", lambda: [stream({"x": zeros}) for _ in range(CALLS)]
    yield "pickle and load Prepared", "one step", lambda: pickle.loads(pickle.dumps(prepared))
    yield "list_passes()", "", onnxloop.list_passes


def rows(folder: Path, sources: list[Path]) -> Iterator[Row]:
    for label in ("--help", "--version", "optimize --help", "passes"):
        yield f"onnxloop {label}", "", partial(command, *label.split())
    for source in sources:
        for verb in ("convert", "optimize"):
            yield (
                f"onnxloop {verb}",
                "/".join(source.parts[-2:]),
                partial(command, verb, source, "-o", folder / "o.onnx"),
            )
    yield from prepared_rows()
    for name, model in inputs(folder).items():
        yield from command_rows(name, model, folder)
        yield from call_rows(name, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path, metavar="SOURCE")
    parser.add_argument("--only", default="", metavar="TEXT", help="rows whose 'what | input' holds this")
    options = parser.parse_args()
    print("| What | Input | Seconds | CPU seconds |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ONNXLOOP_CACHE"] = f"{folder}/cache"
        for what, name, work in rows(Path(folder), options.sources):
            if options.only in f"{what} | {name}":
                start, used = time.perf_counter(), sum(os.times()[:4])
                try:
                    work()
                    figures = f"{time.perf_counter() - start:.3f} | {sum(os.times()[:4]) - used:.2f}"
                except onnxloop.OnnxloopError as error:
                    figures = f"refused | {error}"
                print(f"| `{what}` | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
