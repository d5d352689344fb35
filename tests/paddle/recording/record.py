"""Record programs and their outputs from the installed Paddle into `VERSION.tar.xz` beside this file.

Run it once under each of paddlepaddle 1.8.5 (Python 3.7), 2.6.2 and 3.3.1. It needs nothing from onnxloop.
"""

import importlib
import io
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from specs import CASES

import paddle

MAJOR = int(paddle.__version__[0])
if MAJOR == 1:
    import paddle.fluid as static
else:
    from paddle import static

    paddle.enable_static()


def save(case, folder, program, inputs, outputs, executor):
    if case.training:
        static.save(program, str(folder / "model"))
        (folder / "model.pdopt").unlink()
    elif MAJOR == 1:
        static.io.save_inference_model(str(folder), list(case.inputs), outputs, executor, program)
    else:
        static.save_inference_model(str(folder / "model"), inputs, outputs, executor, program=program)
    for path in [*folder.glob("*.pdmodel"), *folder.glob("__model__")]:
        path.write_bytes(without_paths(path.read_bytes()))


def load(folder, executor):
    if MAJOR == 1:
        return static.io.load_inference_model(str(folder), executor)
    return static.load_inference_model(str(folder / "model"), executor)


def without_paths(serialized):
    """Each op of the old format lists the Python files that made it."""
    program = (static if MAJOR == 1 else paddle.base).proto.framework_pb2.ProgramDesc.FromString(serialized)
    for block in program.blocks:
        for op in block.ops:
            for attribute in [attribute for attribute in op.attrs if attribute.name == "op_callstack"]:
                op.attrs.remove(attribute)
    return program.SerializeToString()


def record(case, folder):
    program, startup = static.Program(), static.Program()
    program.random_seed = startup.random_seed = 1
    names = static.unique_name if MAJOR == 1 else paddle.utils.unique_name
    with static.program_guard(program, startup), names.guard():
        inputs = [static.data(name, spec.declared, spec.dtype) for name, spec in case.inputs.items()]
        for value in inputs:
            value.stop_gradient = not (case.training and "float" in case.inputs[value.name].dtype)
        outputs = list(case.build(*inputs))
    for number, sizes in enumerate(case.sizes):
        generator = np.random.RandomState(number)
        feed = {name: spec.sample(sizes, generator) for name, spec in case.inputs.items()}
        with static.scope_guard(static.Scope()):  # an executor keeps tensor arrays between runs
            executor = static.Executor(paddle.fluid.CPUPlace() if MAJOR == 1 else paddle.CPUPlace())
            if MAJOR > 1:
                paddle.seed(1)
            executor.run(startup)
            if number == 0:
                save(case, folder, program, inputs, outputs, executor)
            runnable, _, fetched = (program, None, outputs) if case.training else load(folder, executor)
            results = executor.run(runnable, feed, fetched)
        labels = [value.name for value in outputs] if case.training else range(len(outputs))
        arrays = {f"in:{name}": array for name, array in feed.items()}
        arrays.update({f"out:{label}": array for label, array in zip(labels, results)})  # noqa: B905
        np.savez(str(folder / f"data{number}.npz"), **arrays)


def main():
    for module in ["fluid_programs"] if MAJOR == 1 else ["operator_programs", "layer_programs", "loop_programs"]:
        importlib.import_module(module)
    with tarfile.open(Path(__file__).with_name(f"{paddle.__version__}.tar.xz"), "w:xz") as archive:
        for case in CASES:
            if MAJOR in case.versions:
                print(case.name, file=sys.stderr)
                with tempfile.TemporaryDirectory() as folder:
                    record(case, Path(folder))
                    for path in sorted(Path(folder).iterdir()):
                        entry = tarfile.TarInfo(f"{case.name}/{path.name}")
                        entry.size = path.stat().st_size
                        archive.addfile(entry, io.BytesIO(path.read_bytes()))


if __name__ == "__main__":
    main()
