"""Weights in side files. Those of a large model stay there: the model only notes where each one lies."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto, TensorProto, helper
from onnx.external_data_helper import uses_external_data

from onnxloop.errors import OnnxloopError
from onnxloop.graph.extents import ELSEWHERE, Extent, entries_of, extent_of
from onnxloop.graph.load import without
from onnxloop.graph.protos import copy_of, stored_tensors
from onnxloop.io.foreign import require_content

MOST_BYTES_READ_WHOLE = 512 << 20
MOST_BYTES_READ_OF_LARGE = 32 << 20  # the smallest weights, which are those of the loops that rewrites gain most on
SMALLEST_EXTERNAL_BYTES = 1024  # shapes and axes stay in the model, where shape inference can read them
_LARGE_BYTES = 128 << 20
_ALIGNMENT = 64


def attach_data(model: ModelProto, path: Path) -> frozenset[Path]:
    """Read the weights that the model at `path` keeps in side files, or note where they lie. Returns those files."""
    found = sorted(((tensor, _locate(tensor, path)) for tensor in on_disk(model)), key=lambda pair: pair[1].length)
    is_large = sum(extent.length for _, extent in found) > MOST_BYTES_READ_WHOLE
    allowance = MOST_BYTES_READ_OF_LARGE if is_large else math.inf
    for tensor, extent in found:
        allowance -= extent.length
        if allowance >= 0 or extent.length < SMALLEST_EXTERNAL_BYTES:
            _read_into(tensor, extent)
        else:
            _refer(tensor, f"{ELSEWHERE}{extent.file}", extent.offset, extent.length)
    return frozenset(extent.file for _, extent in found)


def on_disk(model: ModelProto) -> list[TensorProto]:
    return list(filter(uses_external_data, stored_tensors(model)))


def bytes_of(tensor: TensorProto) -> int:
    return extent_of(tensor).length if uses_external_data(tensor) else len(tensor.raw_data) or tensor.ByteSize()


def weight_bytes(model: ModelProto) -> int:
    return sum(map(bytes_of, stored_tensors(model)))


def is_large(model: ModelProto) -> bool:
    """Whether it is worth some time to hold fewer copies of its weights."""
    return weight_bytes(model) > _LARGE_BYTES


def hollow(model: ModelProto) -> ModelProto:
    """The model without the data of its main graph's weights, in a form that onnx.checker takes."""
    shell = _without_weights(model)
    for tensor in model.graph.initializer:
        if (size := len(tensor.raw_data)) < SMALLEST_EXTERNAL_BYTES:
            shell.graph.initializer.append(tensor)
        else:
            stub = shell.graph.initializer.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            _refer(stub, ELSEWHERE, 0, size)
    return shell


def in_memory(model: ModelProto) -> ModelProto:
    """The model with no reference to any file."""
    model = copy_of(model) if on_disk(model) else model
    for tensor in on_disk(model):
        _read_into(tensor, extent_of(tensor))
    return model


def data_folder(model: ModelProto) -> Path | None:
    """The folder that holds all weights that are on disk."""
    folders = [extent_of(tensor).file.parent for tensor in on_disk(model)]
    return Path(os.path.commonpath(folders)) if folders else None


def relative_to(model: ModelProto, folder: Path) -> ModelProto:
    """The model as it would be stored in its `data_folder`."""
    model = copy_of(model)
    for tensor in on_disk(model):
        file, offset, length = extent_of(tensor)
        _refer(tensor, file.relative_to(folder).as_posix(), offset, length)
    return model


def write_data(model: ModelProto, stream: BinaryIO, name: str) -> ModelProto:
    """Stream the weights into the side file `name`, and return the model that refers to it."""
    original, copied = model, dict[Extent, int]()
    model = _without_weights(original)

    def append(chunks: Iterator[bytes] | list[bytes]) -> int:
        stream.write(bytes(-stream.tell() % _ALIGNMENT))
        start = stream.tell()
        stream.writelines(chunks)
        return start

    def move(tensor: TensorProto) -> None:
        if uses_external_data(tensor):
            if (extent := extent_of(tensor)) not in copied:  # tied weights share their bytes
                copied[extent] = append(extent.chunks())
            _refer(tensor, name, copied[extent], extent.length)
        elif len(data := tensor.raw_data) >= SMALLEST_EXTERNAL_BYTES:
            _refer(tensor, name, append([data]), len(data))

    others = list(stored_tensors(model))
    for weight in original.graph.initializer:  # one at a time: protobuf frees nothing that a message has held
        (tensor := TensorProto()).CopyFrom(weight)
        move(tensor)
        model.graph.initializer.add().CopyFrom(tensor)
    for tensor in others:
        move(tensor)
    return model


def _without_weights(model: ModelProto) -> ModelProto:
    shell = without(model, {"graph"})
    shell.graph.CopyFrom(without(model.graph, {"initializer"}))
    return shell


def _locate(tensor: TensorProto, path: Path) -> Extent:
    entries = entries_of(tensor)
    location = entries.get("location", "")
    try:
        file = Path(os.path.realpath(path.parent / location))
        # A download cache links both the model and its data into one folder of blobs.
        if not any(map(file.is_relative_to, (path.parent.resolve(), path.resolve().parent))):
            raise OnnxloopError(f"{path} keeps weights in {location!r}, which is outside the model's folder")
        if not file.is_file():
            raise OnnxloopError(f"{path} keeps weights in {location!r}, which is missing")
        offset, size = int(entries.get("offset") or 0), file.stat().st_size
        length = int(entries.get("length") or 0) or _declared_bytes(tensor) or size - offset
    except OSError as error:
        raise OnnxloopError(f"cannot read the data file {location!r} of {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError):
        offset = length = size = -1
    if min(offset, length) < 0 or _declared_bytes(tensor) not in (None, length):
        raise OnnxloopError(f"{path} is damaged: the place or size of weight {tensor.name!r} is not valid")
    if offset + length > size:
        require_content(file)
        raise OnnxloopError(f"the data file {file} is truncated: it ends within weight {tensor.name!r}")
    return Extent(file, offset, length)


def _declared_bytes(tensor: TensorProto) -> int | None:
    """None for the types that NumPy lacks, some of which are packed."""
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return math.prod(tensor.dims) * dtype.itemsize if dtype.isbuiltin == 1 else None


def _read_into(tensor: TensorProto, extent: Extent) -> None:
    tensor.raw_data = b"".join(extent.chunks())
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _refer(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    try:
        for key, value in {"location": location, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
    except UnicodeError:
        file = location.removeprefix(ELSEWHERE)
        raise OnnxloopError(f"a model cannot refer to the data file {file!r}: its path is not UTF-8") from None
