"""A model's bytes, a weight at a time. Protobuf's own call needs twice the model's size in memory."""

import hashlib
from collections.abc import Iterator

import onnx
from google.protobuf.message import EncodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import GraphProto, ModelProto

_LENGTH_DELIMITED = 2


def serialized(model: ModelProto) -> Iterator[bytes]:
    """Joined, the pieces equal `model.SerializeToString()`."""
    if len(UnknownFieldSet(model)) or len(UnknownFieldSet(model.graph)) or not model.graph.initializer:
        yield model.SerializeToString()
        return
    (start, end), (nodes, interface) = _around(model, "graph"), _around(model.graph, "initializer")
    yield start + _header(ModelProto.GRAPH_FIELD_NUMBER, len(nodes) + _weights_size(model) + len(interface)) + nodes
    for tensor in model.graph.initializer:
        data = tensor.SerializeToString()
        yield from (_header(GraphProto.INITIALIZER_FIELD_NUMBER, len(data)), data)
    yield interface + end


def is_within_protobuf_limit(model: ModelProto) -> bool:
    try:
        return sum(map(len, serialized(model))) < onnx.checker.MAXIMUM_PROTOBUF
    except EncodeError:
        return False


def sha256_of(model: ModelProto) -> str:
    digest = hashlib.sha256()
    for piece in serialized(model):
        digest.update(piece)
    return digest.hexdigest()


def _weights_size(model: ModelProto) -> int:
    sizes = (tensor.ByteSize() for tensor in model.graph.initializer)
    return sum(len(_header(GraphProto.INITIALIZER_FIELD_NUMBER, size)) + size for size in sizes)


def _around(message: ModelProto | GraphProto, name: str) -> list[bytes]:
    """The fields before this one, and those after it."""
    number, fields = message.DESCRIPTOR.fields_by_name[name].number, message.ListFields()
    sides = ({f.name: x for f, x in fields if f.number < number}, {f.name: x for f, x in fields if f.number > number})
    return [type(message)(**side).SerializeToString() for side in sides]


def _header(number: int, size: int) -> bytes:
    """A field's tag, which is one byte below number 16, and its size as a varint."""
    digits = [size >> shift & 127 for shift in range(0, max(size.bit_length(), 1), 7)]
    return bytes([number << 3 | _LENGTH_DELIMITED, *(digit | 128 for digit in digits[:-1]), digits[-1]])
