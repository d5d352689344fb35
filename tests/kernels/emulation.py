"""Runs CUDA kernels without a GPU: in real ONNX Runtime, through the custom op's CUDA path, on a stand-in driver."""

import ctypes
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from onnxloop.journal import Journal, Settings
from onnxloop.kernels.compiler import extract_kernels
from onnxloop.kernels.cuda.nvrtc import compile_images
from onnxloop.kernels.cuda.source import cuda_source, embedded
from onnxloop.kernels.targets import host_target
from onnxloop.kernels.toolchain import CUDA_GLUE, FLAGS, GLUE, compiler_for, native_files


@dataclass(frozen=True)
class Emulated:
    model: onnx.ModelProto
    library: Path | None
    source: str = ""

    def counts(self):
        """Launches and synchronizations so far."""
        driver = ctypes.CDLL(str(self.library.with_name("driver.so")))
        return driver.launches_so_far(), driver.waits_so_far()


def emulated(model, folder, nvrtc=True, **settings):
    """With `nvrtc`, the source is also compiled for real cards."""
    result, programs = extract_kernels(model, replace(Settings(**settings), device="cuda"), Journal())
    if not programs:
        return Emulated(result, None)
    device, host, _ = cuda_source(programs)
    images = compile_images(device) if nvrtc else {0: b"\x7fELF"}
    target = host_target()
    variant, compiler = target.variants[-1], compiler_for(target)
    alias = f"extern const Kernel *const kernels_{variant.name}[{len(programs) + 1}]"
    alias += ' __attribute__((alias("kernels_cuda")));\n'
    for name, text in (native_files() | {"kernels.cu": device, "host.c": host + embedded(images) + alias}).items():
        (folder / name).write_text(text, encoding="utf-8")
    shutil.copy(Path(__file__).with_name("stand_in_driver.cpp"), folder)
    functions = "-DFUNCTIONS(X)=" + " ".join(f"X({name})" for name in re.findall(r"(\w+_launch\d+)\(", device))
    language = [
        "-std=gnu++17",
        "-O1",
        "-fno-exceptions",
        "-fno-rtti",
        "-fno-threadsafe-statics",
        "-fno-strict-aliasing",
    ]
    compiler.run([*FLAGS[2:], *variant.flags, *language, functions, "-c", "stand_in_driver.cpp", "-o", "d.o"], folder)
    compiler.run(["-shared", "-O2", "d.o", "-lm", "-o", "driver.so"], folder)
    defines = [f"-DWITH_{variant.name}", "-DWITH_cuda", '-DCUDA_PROVIDER="CPUExecutionProvider"']
    defines.append(f'-DCUDA_DRIVER="{folder / "driver.so"}"')
    units = [f"{name}.c" for name in (*GLUE, *CUDA_GLUE, "host")]
    compiler.run([*FLAGS, *defines, "-shared", *units, "-ldl", "-lm", "-o", "kernels.so"], folder)
    return Emulated(result, folder / "kernels.so", device)
