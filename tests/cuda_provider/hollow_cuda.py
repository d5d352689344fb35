"""Loads ONNX Runtime's real CUDA provider without a GPU, over libraries that compute nothing (`hollow_cuda.c`).

The provider then lists its kernels, places nodes, copies and launches as it would on a GPU.
Only values that are merely copied come out right.
"""

import ctypes
import mmap
import multiprocessing
import os
import re
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from onnxloop.kernels.build.targets import host_target
from onnxloop.kernels.build.toolchain import compiler_for

CAPI = Path(find_spec("onnxruntime").origin).with_name("capi")
PROVIDERS = [CAPI / f"libonnxruntime_providers_{name}.so" for name in ("cuda", "tensorrt")]
POSSIBLE = sys.platform == "linux" and all(map(Path.exists, PROVIDERS))
COUNTERS = ("launches", "uploads", "downloads", "device_copies", "synchronizations", "replays", "forbidden")
_SYMBOL_TABLE_BYTES = 1 << 20


@contextmanager
def process(folder):
    """Gives `call(function, *arguments)`, which runs a module-level function in a process that has the libraries."""
    _build(folder)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, LD_LIBRARY_PATH=str(folder)):
            pool.submit(int).result()  # starts the process
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def _build(folder):
    heads = b""
    for provider in PROVIDERS:
        with provider.open("rb") as file:
            heads += file.read(_SYMBOL_TABLE_BYTES)
    functions = _words(rb"(?:__)?cu(?:da|blas|dnn)?[A-Z]\w+|create(?:Infer|Nv)\w+|get(?:Infer|Plugin)\w+", heads)
    with PROVIDERS[0].open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
        functions |= {word.decode() for word in re.findall(rb"cudnn[A-Z]\w+(?=\0)", whole)}  # looked up when needed
    shutil.copy(Path(__file__).with_suffix(".c"), folder)
    (folder / "rest.c").write_text("".join(f"__attribute__((weak)) int {f}() {{ return 0; }}\n" for f in functions))
    compiler_for(host_target()).run(["-shared", "-fPIC", "-O1", "hollow_cuda.c", "rest.c", "-o", "hollow.so"], folder)
    for library in _words(rb"lib(?:cu|nv)\w+\.so\.\d+", heads):
        (folder / library).symlink_to("hollow.so")


def _words(pattern, data):
    return {word.decode() for word in re.findall(rb"(?<=\0)(?:%s)(?=\0)" % pattern, data)}


def counted(action):
    """What `action` asks of CUDA, in a process that runs over the libraries."""
    counts = (ctypes.c_long * len(COUNTERS)).in_dll(ctypes.CDLL("libcuda.so.1"), "hollow_counts")
    before = list(counts)
    action()
    return {name: now - then for name, now, then in zip(COUNTERS, counts, before, strict=True)}
