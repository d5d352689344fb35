"""Kernels for testing the native code, from the C body of their `run`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

from onnxloop.kernels.build.targets import AVX2, AVX512, NEON, Variant

BUILDS = [
    pytest.param((variant, cc), id=f"{variant.name}-{cc or 'zig'}")
    for variant, cc in [(AVX512, ""), (AVX2, ""), (NEON, ""), (AVX512, "gcc"), (AVX2, "gcc")]
]


def c_type(dtype: str) -> str:
    described = np.dtype(dtype)
    return "u8" if described.kind == "b" else f"{described.kind}{8 * described.itemsize}"


@dataclass(frozen=True)
class Handwritten:
    """Inputs and outputs have rank 1. The body sees the inputs as x0, x1, ... and the length of x0 as n."""

    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    body: str
    setup: str = ""
    constant_bytes: int = 0

    def code(self) -> str:
        def entry(kind: str, body: str) -> str:
            names = "".join(f"const {c_type(t)} *x{i} = call->inputs[{i}];" for i, t in enumerate(self.inputs))
            head = f"static const char *{kind}_{self.name}(Call *call)"
            return f"{head} {{ {names} i64 n = call->shapes[0][0];\n{body}\nreturn NULL; }}\n"

        def operands(dtypes: Sequence[str]) -> str:
            items = ", ".join(f"{{{np_dtype_to_tensor_dtype(np.dtype(dtype))}, 1}}" for dtype in dtypes)
            return f"(const Operand[]){{{items}}}"

        return (
            f"{entry('setup', self.setup) if self.setup else ''}{entry('run', self.body)}"
            f'static const Kernel kernel_{self.name} = {{"{self.name}", {len(self.inputs)}, {len(self.outputs)}, '
            f"{operands(self.inputs)}, {operands(self.outputs)}, {self.constant_bytes}, "
            f"{f'setup_{self.name}' if self.setup else 'NULL'}, run_{self.name}}};\n"
        )


def source_of(kernels: Iterable[Handwritten], variant: Variant, preamble: str = "") -> str:
    kernels = list(kernels)
    table = "".join(f"&kernel_{kernel.name}, " for kernel in kernels)
    code = "".join(kernel.code() for kernel in kernels)
    return f'#include "vector.h"\n{preamble}\n{code}const Kernel *const kernels_{variant.name}[] = {{{table}NULL}};\n'
