"""Time the conversion of TensorFlow programs as whole processes, and one of them against tf2onnx's conversion.

Each FOLDER holds case.json (the model, its outputs and any further arguments), or is a folder of such folders.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from measure import COMPILE, OPTIMIZE, cell, contest, machine, markdown, runs_of, use_one_core

from onnxloop.driver.specialize import specialize
from onnxloop.graph.protos import names_of
from onnxloop.runtime.session import Feed, Program

ROUNDS = 3


def rewrite(verb: str, folder: Path, output: Path) -> float:
    """The seconds that the command takes."""
    case = json.loads((folder / "case.json").read_text())
    command = [sys.executable, "-m", "onnxloop", verb, str(folder / case["model"]), "-o", str(output)]
    start = time.perf_counter()
    subprocess.run(
        [*command, "--outputs", ",".join(case["outputs"]), *case.get("args", [])], check=True, capture_output=True
    )
    return time.perf_counter() - start


def one_sequence(folder: Path, length: int) -> Feed:
    """A batch of one: the first recorded sequence, repeated to `length`. A vector of integers holds lengths."""
    data = np.load(min(folder.glob("data*.npz")))
    recorded = {key.removeprefix("in:"): data[key] for key in data if key.startswith("in:")}
    return {
        name: np.full(1, length, x.dtype) if x.ndim == 1 else np.resize(x[0], (1, length, *x.shape[2:]))
        for name, x in recorded.items()
        if x.ndim
    }


def against_tf2onnx(folder: Path, theirs: Path, length: int, scratch: Path) -> str:
    """Their model gets the pins that ours gets, and its inputs with defaults become constants, as ours do."""
    arguments = json.loads((folder / "case.json").read_text()).get("args", [])
    pins = dict(value.split("=") for option, value in itertools.pairwise(arguments) if option == "--set")
    model = specialize(onnx.load(theirs), pins=pins)
    for value in [value for value in model.graph.input if value.name in names_of(model.graph.initializer)]:
        model.graph.input.remove(value)
    onnx.save(model, scratch / "tf2onnx.onnx")
    programs = {"original": Program(scratch / "tf2onnx.onnx")}
    for verb in ("convert", OPTIMIZE, COMPILE):
        rewrite(verb, folder, scratch / f"{verb}.onnx")
        programs[verb] = Program(scratch / f"{verb}.onnx", next(scratch.glob(f"{verb}.kernels.*"), None))
    runs = runs_of(programs, one_sequence(folder, length))
    runs["original"]()  # it keeps dropout's noise, and its first run can differ from the later ones
    outcomes = contest(runs)
    row = [f"{folder.name}, {length} steps", *(cell(outcomes, name) for name in programs)]
    return markdown(["", "tf2onnx", *list(programs)[1:]], [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--against", nargs=2, type=Path, metavar=("FOLDER", "ONNX"), help="a case and tf2onnx's file")
    parser.add_argument("--length", type=int, default=40, help="of the sequence for --against")
    arguments = parser.parse_args()
    use_one_core()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        cases = [path.parent for root in arguments.folders for path in sorted(root.rglob("case.json"))]
        seconds = {
            case.name: min(rewrite("convert", case, Path(name) / "out.onnx") for _ in range(ROUNDS)) for case in cases
        }
        if seconds:
            print("\n" + markdown(["", "convert, whole process"], [[k, f"{s:.2f} s"] for k, s in seconds.items()]))
        if arguments.against:
            print("\n" + against_tf2onnx(*arguments.against, arguments.length, Path(name)))


if __name__ == "__main__":
    main()
