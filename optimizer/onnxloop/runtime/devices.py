"""Whether CUDA works here, with ONNX Runtime's provider or without it, and if not, what is missing."""

import ctypes
import io
import re
import sys
from contextlib import redirect_stdout
from functools import cache

from onnxloop.errors import OnnxloopError

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
BY_COPY = "cuda-by-copy"  # a device for sessions: the CPU provider, whose kernels copy their tensors to the GPU
SETTING = "onnxloop.device"
_OLDEST_DRIVER, _OLDEST_CARD, _CAPABILITY = 13000, (7, 5), (75, 76)  # as in card.c
_DRIVER, _CUDNN = ("nvcuda.dll", "cudnn64_9.dll") if sys.platform == "win32" else ("libcuda.so.1", "libcudnn.so.9")


def require_cuda() -> None:
    if obstacle := _obstacle():
        raise OnnxloopError(f"CUDA is unavailable: {obstacle}")


def require_card() -> None:
    if obstacle := kernel_obstacle():
        raise OnnxloopError(f"CUDA is unavailable: {obstacle}")


def kernel_obstacle() -> str:
    """Why no CUDA kernel can run here, or "". They do not need the provider."""
    return _driver_obstacle() or _card_obstacle()


def can_copy(library: bytes | None) -> bool:
    """Whether it has CUDA kernels, and is recent enough to know the setting."""
    return library is not None and b"kernels_cuda\0" in library and SETTING.encode() in library


@cache
def _obstacle() -> str:
    """Also loads the libraries of NVIDIA's wheels, which the provider would not find by itself."""
    import onnxruntime as ort

    if CUDA_PROVIDER not in ort.get_available_providers():
        return "this ONNX Runtime has no CUDA provider; install onnxruntime-gpu"
    if obstacle := _driver_obstacle():
        return obstacle
    with redirect_stdout(io.StringIO()) as report:  # it has no other way to tell
        ort.preload_dlls()
    missing = re.findall(r"Failed to load ([\w.]+):", report.getvalue()) + ([] if _load(_CUDNN) else [_CUDNN])
    if missing:
        return f"{', '.join(dict.fromkeys(missing))} cannot be loaded; install onnxruntime-gpu[cuda,cudnn]"
    return ""


def _driver_obstacle() -> str:
    if (driver := _load(_DRIVER)) is None:
        return f"there is no NVIDIA driver ({_DRIVER})"
    count = ctypes.c_int()
    if (status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        return f"the NVIDIA driver finds no GPU (status {status})"
    return ""


def _card_obstacle() -> str:
    driver, version, capability = ctypes.CDLL(_DRIVER), ctypes.c_int(), [ctypes.c_int() for _ in _CAPABILITY]
    driver.cuDriverGetVersion(ctypes.byref(version))
    for part, attribute in zip(capability, _CAPABILITY, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, 0)
    if version.value < _OLDEST_DRIVER:
        return "the kernels need NVIDIA driver 580 or later"
    if tuple(part.value for part in capability) < _OLDEST_CARD:
        return "the kernels need a card of compute capability 7.5 or later"
    return ""


def _load(library: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(library)
    except OSError:
        return None
