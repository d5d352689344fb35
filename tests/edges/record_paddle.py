"""Records Paddle's results on the edge values.

Run it under each of paddlepaddle 1.8.5 (Python 3.7), 2.6.2 and 3.3.1, with tests/paddle/recording on PYTHONPATH.
"""

import importlib
import tempfile
from pathlib import Path

from edge_values import feeds, tables, write_archive
from record import MAJOR, static, without_paths
from specs import raw

import paddle

EDGES = importlib.import_module("fluid_edges" if MAJOR == 1 else "paddle_edges")
REFUSED_IN_FLOAT64 = {"erf", "gelu"}


def build(group, dtype, labels):
    """The program, all the labels of its group, its inputs, and its outputs by label."""
    program, outputs = static.Program(), {}
    with static.program_guard(program, static.Program()), (static if MAJOR == 1 else paddle.utils).unique_name.guard():
        inputs = {name: static.data(name, [-1] * x.ndim, dtype) for name, x in feeds(group, dtype)[0].items()}
        functions = getattr(EDGES, group)(*inputs.values(), dtype)
        for label in labels:
            made = functions[label]()
            for k, y in enumerate(made if isinstance(made, (list, tuple)) else [made]):
                saveable = MAJOR > 1 or y.dtype != static.core.VarDesc.VarType.BOOL
                outputs[label + " second" * k] = y if saveable else static.layers.cast(y, "int32")
        for name, x in inputs.items():  # Paddle saves no input that nothing reads
            outputs[f"size of {name}"] = raw("shape", {"Input": x}, dtype="int32") if MAJOR == 1 else paddle.numel(x)
    return program, list(functions), inputs, outputs


def executor():
    return static.Executor((static if MAJOR == 1 else paddle).CPUPlace())


def runner(group, dtype, labels):
    """It runs the program as built. The saved one may end in a `scale`, which hides the sign of a zero."""
    program, _, _, outputs = build(group, dtype, labels)
    running = executor()
    return lambda feed: running.run(program, feed, list(outputs.values()))


def record(group, dtype):
    def has_kernel(label):
        try:
            with static.scope_guard(static.Scope()):
                runner(group, dtype, [label])(feeds(group, dtype)[0])
        except Exception:  # Paddle has no one type for a missing kernel
            return False
        return dtype != "float64" or label not in REFUSED_IN_FLOAT64

    labels = list(filter(has_kernel, build(group, dtype, [])[1]))
    if not labels:
        return {}
    program, _, inputs, outputs = build(group, dtype, labels)
    with tempfile.TemporaryDirectory() as folder, static.scope_guard(static.Scope()):
        if MAJOR == 1:
            static.io.save_inference_model(folder, list(inputs), list(outputs.values()), executor(), program)
        else:
            ends = list(inputs.values()), list(outputs.values())
            static.save_inference_model(f"{folder}/model", *ends, executor(), program=program)
        files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
        files.update({name: without_paths(files[name]) for name in ("__model__", "model.pdmodel") if name in files})
        return {**files, **tables(runner(group, dtype, labels), list(outputs), group, dtype)}


if __name__ == "__main__":
    write_archive(f"paddle-{paddle.__version__}", record)
