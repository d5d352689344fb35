"""CUDA source to machine code, through the NVRTC wheel. No toolkit and no GPU are needed."""

import ctypes
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from onnxloop.errors import OnnxloopError, one_line
from onnxloop.kernels.build.toolchain import cached, native_files

CAPABILITIES = (75, 80, 90, 100, 120)  # machine code also serves the later cards of its major version
_PTX_CAPABILITY = 90  # any other card from there on compiles this one's PTX
_PTX_VERSION = b".version 9.0"  # that of driver 580; NVRTC names its own, whatever the code uses
_OPTIONS = ("--std=c++17", "--fmad=false", "--disable-warnings")
_HEADERS = ("device.h", "scalar.h")


class Image(NamedTuple):
    """As in driver.h."""

    capability: int
    is_ptx: bool
    content: bytes


@cache
def _library() -> ctypes.CDLL:
    spec = find_spec("nvidia")
    folders = [Path(folder, "cu13") for folder in (spec and spec.submodule_search_locations) or ()]
    for path in (
        path for folder in folders for name in ("libnvrtc.so.13", "nvrtc64_130_0.dll") for path in folder.rglob(name)
    ):
        for builtins in path.parent.glob("*nvrtc-builtins*.so.*"):  # NVRTC opens these by name
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path))
    raise OnnxloopError("CUDA kernels need NVRTC: pip install 'onnxloop[cuda]'")


def compile_images(source: str, capabilities: Sequence[int] = CAPABILITIES) -> list[Image]:
    """In the order in which a card should try them."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    headers = {name: native_files()[name] for name in _HEADERS}
    compiled = cache(partial(_compile, source, headers))

    def image(capability: int, kind: str) -> bytes:
        key = source, headers, _OPTIONS, major.value, minor.value, capability
        return cached(key, f".{kind.lower()}", lambda: compiled(capability)[kind])

    with ThreadPoolExecutor() as pool:
        images = list(pool.map(lambda capability: Image(capability, False, image(capability, "CUBIN")), capabilities))
    ptx = re.sub(rb"(?m)^\.version .*", _PTX_VERSION, image(_PTX_CAPABILITY, "PTX"))
    return [*images, Image(_PTX_CAPABILITY, True, ptx)]


def _compile(source: str, headers: dict[str, str], capability: int) -> dict[str, bytes]:
    nvrtc, program = _library(), ctypes.c_void_p()

    def strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
        return (ctypes.c_char_p * len(texts))(*map(str.encode, texts))

    def fetch(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    texts, names = strings([*headers.values()]), strings([*headers])
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", len(headers), texts, names)
    try:
        options = [*_OPTIONS, f"--gpu-architecture=sm_{capability}"]
        if nvrtc.nvrtcCompileProgram(program, len(options), strings(options)):
            log = fetch("ProgramLog").decode(errors="replace")
            cause = re.search(r".*error.*", log)
            raise OnnxloopError(f"NVRTC failed: {one_line(cause[0] if cause else log)}")
        return {kind: fetch(kind) for kind in ("CUBIN", "PTX")}
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
