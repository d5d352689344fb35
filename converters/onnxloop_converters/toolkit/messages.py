"""Protobuf message classes from a short list of the fields that a converter reads. Other fields are skipped."""

from collections.abc import Mapping
from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def declare(messages: Mapping[str, str], enums: Mapping[str, Mapping[str, int]] | None = None) -> SimpleNamespace:
    """The classes, as attributes.

    A message lists its fields as "1 name string, 2 shape Shape, 3 sizes int64*", where `*` means repeated.
    Every single field answers `HasField`, repeated numbers may be packed or not, and enums take unlisted numbers.
    """
    enums = enums or {}
    file = descriptor_pb2.FileDescriptorProto(name="declared", syntax="editions", edition=descriptor_pb2.EDITION_2023)
    for name, numbers in enums.items():
        file.enum_type.add(name=name, value=[{"name": label, "number": number} for label, number in numbers.items()])
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in map(str.split, filter(None, fields.split(","))):
            label = _Field.LABEL_REPEATED if kind.endswith("*") else _Field.LABEL_OPTIONAL
            field, kind = message.field.add(name=field_name, number=int(number), label=label), kind.rstrip("*")
            if kind in messages or kind in enums:
                field.type, field.type_name = _Field.TYPE_ENUM if kind in enums else _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return SimpleNamespace(**{n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in messages})
