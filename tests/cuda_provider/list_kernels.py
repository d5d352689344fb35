"""Rewrites `onnxloop/provider/kernels.txt` from the installed onnxruntime-gpu. It needs Linux, but no GPU."""

import tempfile
from pathlib import Path

import hollow_cuda
import onnx

from onnxloop.provider.table import SEQUENCE, TABLE, type_name

OPEN_ENDED = 2**31 - 1


def listing():
    import onnxruntime
    from onnxruntime.capi._pybind_state import get_all_opkernel_def

    merged = {}  # kernels that differ only in their first type parameter become one
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CUDAExecutionProvider" and not kernel.domain and onnx.defs.has(kernel.op_name):
            first, last = kernel.version_range
            last = first if last == OPEN_ENDED else last  # such a kernel serves only the schema that it names
            constraints = [(name, frozenset(map(_name, types))) for name, types in kernel.type_constraints.items()]
            (name, types), *others = sorted(constraints, key=lambda pair: (pair[0] < "T", pair[0])) or [("", ())]
            merged.setdefault((kernel.op_name, first, last, name, tuple(others)), set()).update(types)
    lines = {}  # and so do neighbouring versions with the same types
    for (op, first, last, name, others), types in sorted(merged.items(), key=lambda item: item[0][:3]):
        text = " ".join(f"{name}={','.join(sorted(types))}" for name, types in [(name, types), *others] if name)
        spans = lines.setdefault((op, text), [])
        if spans and spans[-1][1] >= _previous_version(op, first):
            spans[-1][1] = max(last, spans[-1][1])
        else:
            spans.append([first, last])
    rows = sorted((op, first, last, text) for (op, text), spans in lines.items() for first, last in spans)
    return [
        f"# The CUDA kernels of onnxruntime-gpu {onnxruntime.__version__}, by tests/cuda_provider/list_kernels.py.",
        "# operator, first and last version of its schema, types",
        *(" ".join(map(str, row)).strip() for row in rows),
    ]


def _previous_version(op, version):
    return onnx.defs.get_schema(op, version - 1).since_version if onnx.defs.has(op, version - 1) else version


def _name(text):
    if not text.startswith("tensor("):
        return SEQUENCE if text.startswith("seq(") else "optional"
    return type_name(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(text[7:-1].upper())))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, hollow_cuda.process(Path(folder)) as call:
        import list_kernels  # by this name, the other process finds it too

        TABLE.write_text("\n".join(call(list_kernels.listing)) + "\n", encoding="utf-8")
