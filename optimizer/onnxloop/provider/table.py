"""Which nodes the CUDA provider takes, and which of their operands it keeps on the host."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxloop.ops.recurrent import GATES, LENGTHS, USUAL_ACTIVATIONS

TABLE = Path(__file__).with_name("kernels.txt")
SEQUENCE = "sequence"  # in place of an element type

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_SECOND_ON_HOST = ("CumSum", "Expand", "OneHot", "Reshape", "Split", "Squeeze", "Tile", "TopK", "Trilu", "Unsqueeze")
HOST_INPUTS: Mapping[str, Sequence[int]] = {
    **dict.fromkeys([*_SECOND_ON_HOST, "SequenceAt", "SequenceErase", *(f"Reduce{op}" for op in _REDUCTIONS)], (1,)),
    **dict.fromkeys(["ConstantOfShape", "If"], (0,)),
    **dict.fromkeys(GATES, (LENGTHS,)),
    **dict.fromkeys(["Pad", "Resize"], (1, 2, 3)),
    "Dropout": (1, 2),
    "Loop": (0, 1),
    "MatMulInteger": (2, 3),
    "NonMaxSuppression": (2, 3, 4),
    "Range": (0, 1, 2),
    "SequenceInsert": (2,),
    "Slice": (1, 2, 3, 4),
}
HOST_OUTPUTS = frozenset({"SequenceLength", "Shape", "Size"})

Types = Sequence[str | None]  # of operands: "float32", "sequence", or None where it is absent or unknown


class _Kernel(NamedTuple):
    versions: range  # of the operator's schema
    types: dict[str, list[str]]  # for each type parameter


def type_name(dtype: np.dtype) -> str:
    return "string" if dtype.kind == "O" else dtype.name


def missing_kernel(op: str, opset: int, inputs: Types, outputs: Types = ()) -> str:
    """Why a standard operator falls to the CPU, or "" if the provider has a kernel for it."""
    if op not in _kernels() or not onnx.defs.has(op, opset):
        return f"there is no CUDA kernel for {op}"
    schema = onnx.defs.get_schema(op, opset)
    kernels = [kernel for kernel in _kernels()[op] if schema.since_version in kernel.versions]
    if not kernels:
        return f"there is no CUDA kernel for {op} at opset {opset}"
    used = [*parameters(schema.inputs, inputs), *parameters(schema.outputs, outputs)]
    if any(all(not kind or kind in kernel.types.get(name, [kind]) for name, kind in used) for kernel in kernels):
        return ""
    kinds = dict.fromkeys(kind for name, kind in used if kind and name in kernels[0].types)
    return f"there is no CUDA kernel for {op} on {' and '.join(kinds)}"


def parameters(formals: Sequence[Any], types: Types) -> list[tuple[str, str | None]]:
    """Each operand's type parameter and type. The last formal one may stand for many."""
    return [(formals[min(position, len(formals) - 1)].type_str, kind) for position, kind in enumerate(types) if formals]


def cudnn_refusal(op: str, attributes: Mapping[str, Any], peepholes: bool) -> str:
    """Why the provider leaves a recurrent operator to the CPU, or ""."""
    names = [name.decode() if isinstance(name, bytes) else name for name in attributes.get("activations", ())]
    unsupported = {
        "peepholes": peepholes,
        "other activations than the usual ones": [name.lower() for name in names]
        != [name.lower() for name in USUAL_ACTIVATIONS[op] * 2][: len(names)],
        "a reset before the product": op == "GRU" and not attributes.get("linear_before_reset"),
        "input_forget": attributes.get("input_forget"),
        **{name: name in attributes for name in ("activation_alpha", "activation_beta", "clip")},
    }
    return next((f"cuDNN has no {op} with {feature}" for feature, present in unsupported.items() if present), "")


@cache
def _kernels() -> dict[str, list[_Kernel]]:
    kernels: dict[str, list[_Kernel]] = {}
    for line in TABLE.read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            op, first, last, *constraints = line.split()
            types = {name: kinds.split(",") for name, kinds in (text.split("=") for text in constraints)}
            kernels.setdefault(op, []).append(_Kernel(range(int(first), int(last) + 1), types))
    return kernels
