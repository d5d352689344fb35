"""Whether ONNX Runtime's CUDA provider works here, and if not, what is missing."""

import ctypes
import io
import re
import sys
from contextlib import redirect_stdout
from functools import cache

from onnxloop.errors import OnnxloopError

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
_DRIVER, _CUDNN = ("nvcuda.dll", "cudnn64_9.dll") if sys.platform == "win32" else ("libcuda.so.1", "libcudnn.so.9")


def require_cuda() -> None:
    if obstacle := _obstacle():
        raise OnnxloopError(f"CUDA is unavailable: {obstacle}")


@cache
def _obstacle() -> str:
    """Also loads the libraries of NVIDIA's wheels, which the provider would not find by itself."""
    import onnxruntime as ort

    if CUDA_PROVIDER not in ort.get_available_providers():
        return "this ONNX Runtime has no CUDA provider; install onnxruntime-gpu"
    if (driver := _load(_DRIVER)) is None:
        return f"there is no NVIDIA driver ({_DRIVER})"
    count = ctypes.c_int()
    if (status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        return f"the NVIDIA driver finds no GPU (status {status})"
    with redirect_stdout(io.StringIO()) as report:  # it has no other way to tell
        ort.preload_dlls()
    missing = re.findall(r"Failed to load ([\w.]+):", report.getvalue()) + ([] if _load(_CUDNN) else [_CUDNN])
    if missing:
        return f"{', '.join(dict.fromkeys(missing))} cannot be loaded; install onnxruntime-gpu[cuda,cudnn]"
    return ""


def _load(library: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(library)
    except OSError:
        return None
