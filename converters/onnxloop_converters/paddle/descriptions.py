"""Reads the format of Paddle 1 and 2: `__model__` and `.pdmodel` files hold a ProgramDesc message."""

from typing import Any

from onnxloop.ops.table import UnknownError
from onnxloop_converters.paddle.branches import join_branches
from onnxloop_converters.paddle.program import DEEPEST, DTYPES, Block, Op, Program, Slots, Variable, control
from onnxloop_converters.toolkit.messages import declare

MESSAGES = declare(
    {
        "ProgramDesc": "1 blocks BlockDesc*, 4 version Version",
        "Version": "1 number int64",
        "BlockDesc": "3 vars VarDesc*, 4 ops OpDesc*",
        "VarDesc": "1 name string, 2 type VarType, 3 persistable bool, 4 need_check_feed bool",
        "VarType": "1 kind int32, 3 tensor LoDTensorDesc, 4 array LoDTensorDesc",
        "LoDTensorDesc": "1 desc TensorDesc, 2 lod_level int32",
        "TensorDesc": "1 dtype int32, 2 dims int64*",
        "OpDesc": "1 inputs Slot*, 2 outputs Slot*, 3 type string, 4 attrs Attr*",
        "Slot": "1 slot string, 2 names string*",
        "Attr": "1 name string, 2 kind int32, 3 i int32, 4 f float, 5 s bytes, 6 ints int32*, 7 floats float*,"
        "8 strings bytes*, 10 b bool, 11 bools bool*, 12 block int32, 13 l int64, 14 blocks int32*, 15 longs int64*,"
        "16 doubles double*, 17 var string, 18 vars string*, 19 d double, 20 scalar Scalar, 21 scalars Scalar*",
        "Scalar": "2 b bool, 3 l int64, 4 d double",
    }
)
# The field that holds each kind of attribute.
_FIELDS = "i f s ints floats strings b bools block l blocks longs doubles var vars d scalar scalars"
_TENSOR, _ARRAY = 7, 13


def read_description(content: bytes) -> Program:
    description = MESSAGES.ProgramDesc.FromString(content)
    blocks = description.blocks
    if not blocks or not blocks[0].ops:
        raise UnknownError("it has no ops")
    root = _Reader(blocks, description.version.number).block(0, 0)
    declared = [variable for block in reversed(blocks) for variable in block.vars if variable.type.kind == _TENSOR]
    variables = {variable.name: _variable(variable.type.tensor) for variable in declared}

    def ends(kind: str) -> list[Op]:
        return sorted((op for op in root.ops if op.type == kind), key=lambda op: op.attrs["col"])

    fed = [variable.name for variable in blocks[0].vars if variable.need_check_feed]
    inputs = [op.outputs["Out"][0] for op in ends("feed")] or fed
    outputs = [op.inputs["X"][0] for op in ends("fetch")]
    parameters = list(dict.fromkeys(variable.name for variable in declared if variable.persistable))
    block = Block([op for op in root.ops if op.type not in ("feed", "fetch")])
    return Program(block, variables, inputs, outputs, parameters)


def _variable(tensor: Any) -> Variable:
    return Variable(DTYPES.get(tensor.desc.dtype), tuple(tensor.desc.dims), tensor.lod_level > 0)


class _Reader:
    def __init__(self, blocks: Any, version: int):
        self.unread, self.version = dict(enumerate(blocks)), version

    def block(self, index: int, depth: int) -> Block:
        if index not in self.unread:
            raise UnknownError(f"block {index} is missing or used twice")
        if depth > DEEPEST:
            raise UnknownError(f"its blocks are nested over {DEEPEST} deep")
        block = self.unread.pop(index)
        arrays = [
            Op("create_array", {}, {"Out": [variable.name]}, {"dtype": variable.type.array.desc.dtype})
            for variable in block.vars
            if variable.type.kind == _ARRAY
        ]
        private = frozenset(variable.name for variable in block.vars if not variable.persistable)
        return Block(join_branches(arrays + [self.op(op, depth) for op in block.ops]), private)

    def op(self, message: Any, depth: int) -> Op:
        op = Op(message.type, _slots(message.inputs), _slots(message.outputs), {"version": self.version})
        for attribute in message.attrs:
            field = _FIELDS.split()[attribute.kind]
            value = getattr(attribute, field)
            if field in ("var", "vars"):  # an attribute that is computed
                op.inputs[attribute.name] = [value] if field == "var" else list(value)
            elif field == "block":
                op.blocks.append(self.block(value, depth + 1))
            elif not attribute.name.startswith("op_"):
                op.attrs[attribute.name] = list(map(_plain, value)) if field[1:].endswith("s") else _plain(value)
        if op.type == "while":
            (body,) = op.blocks
            return control("while", "Condition", op.inputs["Condition"][0], [body])
        if op.type == "recurrent":
            op.outputs["overwritten"] = sorted(op.blocks[0].writes - op.writes)
        if op.type == "batch_norm" and op.attrs.get("is_test") and not op.attrs.get("trainable_statistics"):
            op.outputs = {"Y": op.outputs["Y"]}  # it lists the statistics too, but leaves them as they are
        return op


def _slots(slots: Any) -> Slots:
    return {slot.slot: list(slot.names) for slot in slots if slot.names}


def _plain(value: Any) -> Any:
    if isinstance(value, MESSAGES.Scalar):
        return next((number for _, number in value.ListFields()), 0)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
