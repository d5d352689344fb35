"""Check and time the CUDA kernels on workloads, beside the JAX ports on the same card; write a table.

Needs CuPy, and JAX with CUDA. Where ONNX Runtime's CUDA provider works, it also times the original, `optimize` and
`compile` there. Each FOLDER is a workload, or a folder of them.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from measure import markdown, ratio_text
from run import SIZES, workload_inputs

import onnxloop
from onnxloop.errors import one_line
from onnxloop.runtime.compare import distance
from onnxloop.runtime.session import Program, open_session, race

PROVIDER = "CUDAExecutionProvider"


def build(folder: Path, scratch: Path) -> None:
    """Both results, and the original's outputs on the CPU at each size."""
    (out := scratch / folder.name).mkdir()
    onnxloop.compile(folder / "model.onnx", out / "compile.onnx", device="cuda", check=False)
    onnxloop.optimize(folder / "model.onnx", out / "optimize.onnx", device="cuda", check=False)
    original = open_session(Program(folder / "model.onnx"))
    for size in SIZES:
        np.savez(out / f"{size}.npz", *original.run(None, workload_inputs(folder, size)))


def kernels_on(folder: Path, scratch: Path, size: str):
    from cupy_kernels import bind

    out = scratch / folder.name
    return bind(out / "compile.onnx", out / "compile.kernels.so", workload_inputs(folder, size))


def on_provider(model: Path, library: Path | None, feed: dict):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    if library:
        options.register_custom_ops_library(str(library))
    session = ort.InferenceSession(str(model), options, providers=[(PROVIDER, {"use_tf32": "0"})])
    if PROVIDER not in session.get_providers():
        raise RuntimeError("the CUDA provider did not start")
    return partial(session.run, None, feed)


def fastest_port(folder: Path, feed: dict):
    import jax
    from jax_ports import variants

    jax.config.update("jax_default_matmul_precision", "highest")  # its default, TF32, gives other results
    runs = variants(folder, feed)
    for run in runs:
        run()
    return runs[int(np.argmin(race(runs, 0.05)))] if runs else None


def measure(folder: Path, scratch: Path, size: str, provider: bool) -> dict[str, float | str]:
    feed, out = workload_inputs(folder, size), scratch / folder.name
    expected = list(np.load(out / f"{size}.npz").values())
    makers = {"kernels": partial(kernels_on, folder, scratch, size), "JAX": partial(fastest_port, folder, feed)}
    if provider:
        makers["original"] = partial(on_provider, folder / "model.onnx", None, feed)
        makers["optimize"] = partial(on_provider, out / "optimize.onnx", None, feed)
        makers["compile"] = partial(on_provider, out / "compile.onnx", out / "compile.kernels.so", feed)
    outcomes, runs = {}, {}
    for name, make in makers.items():
        try:
            if run := make():
                arrays = [x.get() if hasattr(x, "get") else np.asarray(x) for x in run()]
                same = distance([x.astype(np.int64) if x.dtype.kind == "i" else x for x in arrays], expected) <= 1
                (runs if same else outcomes)[name] = run if same else "wrong"
        except Exception as error:
            outcomes[name] = f"fails: {one_line(error, 80)}"
    return outcomes | dict(zip(runs, race([*runs.values()], 0.1 * len(runs)) if runs else [], strict=True))


def table(rows: dict[str, dict], provider: bool) -> str:
    pairs = [("JAX", "kernels"), *([("original", "optimize"), ("original", "compile")] if provider else [])]
    names = list(dict.fromkeys(name for pair in pairs for name in pair))
    lines, ratios = [], [[] for _ in pairs]
    for label, row in rows.items():
        lines.append([label, *(f"{t:.3f} ms" if isinstance(t := row.get(name, "-"), float) else t for name in names)])
        for column, (before, after) in zip(ratios, pairs, strict=True):
            timed = isinstance(row.get(before), float) and isinstance(row.get(after), float)
            column += [row[before] / row[after]] if timed else []
            lines[-1].append(ratio_text(column[-1]) if timed else "-")
    means = [f"{ratio_text(geometric_mean(column))} (of {len(column)})" if column else "-" for column in ratios]
    header = ["workload", *names, *(f"{after} over {before}" for before, after in pairs)]
    return markdown(header, [*lines, ["**geometric mean**", *[""] * len(names), *means]])


def sanitize(workloads: list[Path], scratch: Path) -> tuple[str, bool]:
    if not shutil.which("compute-sanitizer"):
        return "compute-sanitizer is not installed.", True
    command = [sys.executable, __file__, *map(str, workloads), "--only-run", str(scratch)]
    tools = ["memcheck", "racecheck", "synccheck"]
    started = [
        subprocess.Popen(["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *command], stdout=sys.stderr)
        for tool in tools
    ]
    verdicts = ["clean" if process.wait() == 0 else "NOT CLEAN" for process in started]
    summary = ", ".join(f"{tool} {verdict}" for tool, verdict in zip(tools, verdicts, strict=True))
    return f"compute-sanitizer, at small size: {summary}.", set(verdicts) == {"clean"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results", help="the folder to write to")
    parser.add_argument("--only-run", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    workloads = [path.parent.resolve() for root in args.folders for path in sorted(root.rglob("workload.json"))]
    if args.only_run:
        for folder in workloads:
            kernels_on(folder, args.only_run, "small")()
        return
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import cupy
    import onnxruntime as ort

    provider = PROVIDER in ort.get_available_providers()
    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    absent = " onnxruntime-gpu is not installed, so nothing ran under the CUDA provider."
    parts = ["# GPU results", f"{card}. Kernels are called through their C entry points.{'' if provider else absent}"]
    right = True
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            list(pool.map(partial(build, scratch=scratch), workloads))
        for size in SIZES:
            rows = {folder.name: measure(folder, scratch, size, provider) for folder in workloads}
            right &= all(isinstance(t, float) for row in rows.values() for name, t in row.items() if name != "JAX")
            parts += [f"## {size.title()} size", table(rows, provider)]
            print(*parts[-2:], sep="\n\n", flush=True)
        verdict, clean = sanitize(workloads, scratch)
    print(*parts[:2], verdict, sep="\n\n")
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "gpu.md").write_text("\n\n".join([*parts, verdict]) + "\n")
    sys.exit(0 if right and clean else 1)


if __name__ == "__main__":
    main()
