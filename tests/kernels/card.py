"""Where there is a GPU, the kernel tests run their CUDA on it instead of under emulation."""

from functools import cache, partial
from unittest import mock

import onnx

from onnxloop import OnnxloopError
from onnxloop.kernels import compiler
from onnxloop.kernels.cuda.nvrtc import CAPABILITIES, compile_images
from onnxloop.passes.journal import Journal, Settings
from onnxloop.runtime.devices import BY_COPY, require_card
from onnxloop.runtime.session import Program, open_session


@cache
def has_card():
    try:
        require_card()
    except OnnxloopError:
        return False
    return True


def on_card(model, folder, capabilities=CAPABILITIES, **settings):
    """A session of plain ONNX Runtime. Its CPU kernels are made to fail, so that none can stand in unnoticed."""

    def build_library(sources, target):
        broken = {
            variant: text.replace("    return error;", '    return "on the CPU";') for variant, text in sources.items()
        }
        return real(broken | {compiler.CUDA: sources[compiler.CUDA]}, target)

    real, images = compiler.build_library, partial(compile_images, capabilities=capabilities)
    with mock.patch.multiple(compiler, compile_images=images, build_library=build_library):
        built = compiler.compile_model(model, Settings(**settings, device="cuda"), Journal())
    onnx.save(built.model, folder / "card.onnx")
    library = folder / f"card{built.suffix}" if built.library else None
    if library:
        library.unlink(missing_ok=True)
        library.write_bytes(built.library)
    return open_session(Program(folder / "card.onnx", library, optimized=False, device=BY_COPY))
