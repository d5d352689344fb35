"""Checks that `optimize --device cuda` leaves nothing in a loop, and no recurrent operator, without a CUDA kernel.

python tests/cuda_provider/check_bodies.py FOLDER...      for each FOLDER/*/model.onnx
"""

import sys
from pathlib import Path

import onnxloop
from onnxloop.ops.recurrent import GATES
from onnxloop.provider.placement import SHAPE_CHAIN, place


def strays(model):
    return [
        f"{node.operator} {node.name!r}: {node.reason}"
        for placement in place(model)
        for node in placement.nodes
        if node.reason not in ("", SHAPE_CHAIN) and (placement.loop or node.operator in GATES)
    ]


def faults(path):
    result = onnxloop.optimize(path, device="cuda")
    unchecked = [] if result.check.status == "passed" else [f"not checked: {result.check.reason}"]
    return strays(result.model) + unchecked + [f"left out {fault.rewrite}: {fault.reason}" for fault in result.left_out]


def main(folders):
    paths = [path for folder in folders for path in sorted(Path(folder).glob("*/model.onnx"))]
    failed = not paths
    for path in paths:
        found = faults(path)
        print(f"{path.parent.name}: {'; '.join(found) or 'ok'}")
        failed |= bool(found)
    return int(failed) if paths else "there is no FOLDER/*/model.onnx"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
