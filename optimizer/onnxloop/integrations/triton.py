"""The `config.pbtxt` that Triton's ONNX Runtime backend needs for a model and its library."""

from pathlib import PurePosixPath

from google.protobuf.text_encoding import CEscape
from onnx import ModelProto, TensorProto, ValueInfoProto

from onnxloop.errors import OnnxloopError
from onnxloop.graph.protos import dims_of, names_of

_TYPES = {
    "FLOAT": "FP32",
    "DOUBLE": "FP64",
    "FLOAT16": "FP16",
    "BFLOAT16": "BF16",
    "BOOL": "BOOL",
    "STRING": "STRING",
} | {name: name for bits in (8, 16, 32, 64) for name in (f"INT{bits}", f"UINT{bits}")}


def model_config(model: ModelProto, repository: str, name: str, version: int, library_suffix: str | None) -> str:
    """`repository` is the path on the server: the backend does not look for a library in the model's folder."""
    weights = names_of(model.graph.initializer)
    lines = [f"name: {_quoted(name)}", 'backend: "onnxruntime"', "max_batch_size: 0"]
    lines += [_tensor("input", value) for value in model.graph.input if value.name not in weights]
    lines += [_tensor("output", value) for value in model.graph.output]
    if library_suffix is not None:
        library = PurePosixPath(repository, name, str(version), f"model.kernels{library_suffix}")
        lines.append(f"model_operations {{ op_library_filename: {_quoted(str(library))} }}")
    return "\n".join(lines) + "\n"


def _tensor(role: str, value: ValueInfoProto) -> str:
    kind, dims = _TYPES.get(TensorProto.DataType.Name(value.type.tensor_type.elem_type)), dims_of(value.type)
    if kind is None:
        raise OnnxloopError(f"Triton has no type for {role} {value.name!r}: it takes tensors of numbers or strings")
    if dims is None:
        raise OnnxloopError(f"Triton needs the rank of {role} {value.name!r}, and the model does not declare it")
    sizes = [dim if isinstance(dim, int) else -1 for dim in dims] or [1]  # Triton has no scalars
    return f"{role} {{ name: {_quoted(value.name)} data_type: TYPE_{kind} dims: {sizes} }}"


def _quoted(text: str) -> str:
    data = text.encode(errors="surrogateescape")  # a folder's name need not be UTF-8
    return f'"{CEscape(data, as_utf8=False)}"'
