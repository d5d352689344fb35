"""Time the conversion of Paddle programs, each as a whole process, and one converted model against another ONNX file.

Each FOLDER holds a program and case.json, which lists its "outputs", or is a folder of such folders. With --against,
the first FOLDER's program is timed on its data0.npz: converted, optimized and compiled, whole and with each loop cut
out. The "original" of those rows is the given ONNX file, such as the one that the model's publisher made.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
from measure import ORIGINAL, contest, markdown, our_programs, our_table, runs_of, use_one_core
from onnx import ModelProto, NodeProto
from published import cut_out

import onnxloop
from onnxloop.graph.protos import names_of
from onnxloop.runtime.session import Feed, Program, race
from onnxloop.verify.inputs import read_sample

ROUNDS = 3


def conversion_seconds(case: Path, scratch: Path) -> float:
    outputs = ",".join(json.loads(case.read_text())["outputs"])
    command = [
        sys.executable,
        "-m",
        "onnxloop",
        "convert",
        case.parent,
        "-o",
        scratch / "out.onnx",
        "--outputs",
        outputs,
    ]
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return min(times)


def loops_of(model: ModelProto) -> list[NodeProto]:
    return [node for node in model.graph.node if node.op_type in ("Loop", "Scan")]


def saved(model: ModelProto, scratch: Path) -> Path:
    path = Path(tempfile.mkdtemp(dir=scratch)) / "model.onnx"  # a process loads a library's path only once
    onnx.save(model, path)
    return path


def compare(ours: tuple[ModelProto, Feed], theirs: tuple[ModelProto, Feed], scratch: Path, whole: bool) -> dict:
    """Two cut-out loops have other inputs and outputs, so there only our own results can be compared."""
    path = saved(ours[0], scratch)
    runs = runs_of(our_programs(path, path.parent, ours[1]), ours[1])
    other = runs_of({ORIGINAL: Program(saved(theirs[0], scratch))}, theirs[1])
    outcomes = contest(runs | other if whole else runs)
    if not whole:
        converted, given = race([runs[ORIGINAL], other[ORIGINAL]], 1.0, rounds=5)
        outcomes[ORIGINAL] *= given / converted
    return outcomes


def against(folder: Path, reference: Path, scratch: Path) -> str:
    ours, theirs = onnxloop.convert(folder).model, onnx.load(reference)
    feed = read_sample(folder / "data0.npz", ours.graph, {})
    their_feed = dict(zip(names_of(theirs.graph.input), map(feed.get, names_of(ours.graph.input)), strict=True))
    outcomes = {folder.name: compare((ours, feed), (theirs, their_feed), scratch, whole=True)}
    for our_loop, their_loop in zip(loops_of(ours), loops_of(theirs), strict=False):
        a, b = cut_out(ours, our_loop, feed, scratch), cut_out(theirs, their_loop, their_feed, scratch)
        if a and b:
            outcomes[f"{our_loop.name} alone"] = compare(a, b, scratch, whole=False)
    return our_table(outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--against", type=Path, metavar="MODEL.onnx")
    arguments = parser.parse_args()
    use_one_core()
    with tempfile.TemporaryDirectory() as name:
        if arguments.against:
            print(against(arguments.folders[0], arguments.against, Path(name)))
        else:
            cases = [case for root in arguments.folders for case in sorted(root.rglob("case.json"))]
            rows = [[case.parent.name, f"{conversion_seconds(case, Path(name)):.2f} s"] for case in cases]
            print(markdown(["", "convert"], rows))


if __name__ == "__main__":
    main()
