"""Damages models at random, and reports each one that ends in anything but a result or an OnnxloopError.

python tests/robust/mutations.py COUNT [FIRST_SEED [MODEL...]]
"""

import io
import multiprocessing
import random
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import onnx

import onnxloop
from onnxloop.report import json_view, terminal

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted([*ROOT.glob("models/*/model.onnx"), *ROOT.glob("benchmarks/workloads/*/model.onnx")])
SMALL = [path for path in EXAMPLES if path.stat().st_size < 15_000]
NUMBERS = [0, 1, 2, 3, 7, 9, 16, -1, -2, 100, 2**31 - 1, 2**62, -(2**63)]
SECONDS = 20


def with_bytes_changed(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 4])):
        at = draw.randrange(len(data))
        data[at] = draw.choice([draw.randrange(256), data[at] ^ 1 << draw.randrange(8)])
    return bytes(data)


def _fields(message):
    for field, value in message.ListFields():
        yield message, field, value
        if field.message_type:
            for part in value if field.is_repeated else [value]:
                yield from _fields(part)


def with_a_field_changed(data, draw):
    """Most changed bytes only break the parse or a name. This reaches sizes, types, axes and operands."""
    model = onnx.load_from_string(data)
    fields = list(_fields(model))
    kind = draw.choice(sorted({field.full_name for _, field, _ in fields}))
    alike = [entry for entry in fields if entry[1].full_name == kind]
    (message, field, value), (_, _, other) = draw.choice(alike), draw.choice(alike)
    other = draw.choice(other) if field.is_repeated else other
    if isinstance(other, int):
        other = draw.choice(NUMBERS if field.cpp_type == field.CPPTYPE_INT64 else NUMBERS[:5])
    elif isinstance(other, bytes):
        other = draw.choice(NUMBERS).to_bytes(8, "little", signed=True) * (len(value) // 8)
    if field.is_repeated:
        at, action = draw.randrange(len(value)), draw.choice(["remove", "add", "replace"])
        if action != "remove":
            value.insert(at + 1, other)
        if action != "add":
            del value[at]
    elif field.message_type or draw.random() < 0.2 or (field.enum_type and other > 1):
        message.ClearField(field.name)
    else:
        setattr(message, field.name, other)
    return model.SerializeToString()


def run_verb(path, draw):
    graph, output = onnx.load(path.with_name("whole.onnx")).graph, path.with_name("out") / "model.onnx"
    first = graph.input[0].name if graph.input else ""
    verb, arguments, options = draw.choice(
        [
            *[("optimize", [output], {"check": False, "memory": True})] * 3,
            *[("compile", [output], {"check": False})] * 3,
            ("optimize", [output], {"check": False, "device": "cuda", "unroll": True}),
            ("inspect", [], {"html": path.with_name("page.html"), "portable": True, "device": "cuda"}),
            ("convert", [output], {"outputs": graph.node[0].output[:1], "set": {first: 0}}),
            ("wrap", [output], {"slice": [first]}),
            ("grad", [output], {"wrt": [first]}),
            ("triton", [output.with_name("served")], {}),
        ]
    )
    with mock.patch("onnxloop.kernels.compiler.build_library", return_value=b"unbuilt"), redirect_stdout(io.StringIO()):
        result = getattr(onnxloop, verb)(path, *arguments, **options)
        terminal.show(result)
        json_view.show(result)


def fault_of(seed, models=SMALL):
    """The end of the traceback, or nothing."""
    draw = random.Random(seed)
    data = draw.choice(models).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "whole.onnx").write_bytes(data)
        (path := Path(folder, "in.onnx")).write_bytes((with_bytes_changed, with_a_field_changed)[seed % 2](data, draw))
        try:
            run_verb(path, draw)
        except onnxloop.OnnxloopError:
            pass
        except Exception as error:
            ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "onnxloop" in frame.filename]
            places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in ours[:-5:-1])
            return f"{type(error).__name__} at {places}: {str(error)[:100]}"
    return ""


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    models, faults, pool = list(map(Path, sys.argv[3:])) or SMALL, Counter(), multiprocessing.Pool(1)
    for seed in range(first, first + count):
        try:
            fault = pool.apply_async(fault_of, (seed, models)).get(SECONDS)
        except multiprocessing.TimeoutError:
            pool.terminate()
            fault, pool = "crashed or hung", multiprocessing.Pool(1)
        if fault:
            faults[fault] += 1
            print(seed, fault, flush=True)
    pool.terminate()
    print(f"{faults.total()} faults in {count} files")
    sys.exit(bool(faults))
