"""Reads parameters: records in one file or in one file each, or the arrays of a pickle."""

import math
import struct
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from onnxloop.errors import OnnxloopError
from onnxloop.io.files import read_bytes
from onnxloop_converters.paddle.descriptions import MESSAGES
from onnxloop_converters.paddle.pickles import read_pickled_arrays
from onnxloop_converters.paddle.program import DTYPES, Program, Variable

Arrays = dict[str, np.ndarray]


def read_parameters(path: Path, program: Program, wanted: Collection[str]) -> Arrays:
    """`path` is the program's file."""
    if not wanted:
        return {}
    combined = [path.with_suffix(".pdiparams"), path.with_name("__params__"), path.with_name("params")]
    pickled = path.with_suffix(".pdparams")
    if not combined[0].is_file() and pickled.is_file():
        return _from_pickles(pickled, program, wanted)
    if file := next(filter(Path.is_file, combined), None):
        return _from_records(file, program, sorted(program.parameters))
    arrays: Arrays = {}
    for name in wanted:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise OnnxloopError(f"parameter {name!r} of {path} would be read from outside the model's folder")
        if not (file := path.parent / name).is_file():
            other = combined[0] if path.suffix else combined[1]
            raise OnnxloopError(
                f"parameter {name!r} is missing: there is neither {other} nor a file of that name beside it"
            )
        arrays |= _from_records(file, program, [name])
    return arrays


def _from_pickles(file: Path, program: Program, wanted: Collection[str]) -> Arrays:
    arrays = read_pickled_arrays(file)
    if not arrays.keys() >= set(wanted) and (optimizer := file.with_suffix(".pdopt")).is_file():
        arrays = read_pickled_arrays(optimizer) | arrays
    for name in wanted:
        if name not in arrays:
            raise OnnxloopError(f"{file} lacks parameter {name!r}")
        _require_declared(file, name, Variable(arrays[name].dtype, arrays[name].shape), program)
    return arrays


def _from_records(file: Path, program: Program, names: Iterable[str]) -> Arrays:
    content, arrays, offset = read_bytes(file), {}, 0
    for name in names:
        try:
            found, offset = _header(content, offset)
            _require_declared(file, name, found, program)
            if offset + math.prod(found.shape) * np.dtype(found.dtype).itemsize > len(content):
                raise EOFError
        except (EOFError, struct.error, OverflowError):
            raise OnnxloopError(f"{file} is too short: it ends before the end of parameter {name!r}") from None
        except DecodeError:
            raise OnnxloopError(f"{file} is damaged, or no Paddle parameter file, at parameter {name!r}") from None
        arrays[name] = np.frombuffer(content, found.dtype, math.prod(found.shape), offset).reshape(found.shape)
        offset += arrays[name].nbytes
    if offset != len(content):
        raise OnnxloopError(f"{file} does not match the program: it goes on after the last parameter, {name!r}")
    return arrays


def _header(content: bytes, offset: int) -> tuple[Variable, int]:
    """A record's type, and where its elements start."""
    version, levels = struct.unpack_from("<IQ", content, offset)
    if version:
        raise DecodeError
    offset += 12
    for _ in range(levels):
        offset += 8 + struct.unpack_from("<Q", content, offset)[0]
    _, size = struct.unpack_from("<II", content, offset)
    end = offset + 8 + size
    if end > len(content):
        raise EOFError
    tensor = MESSAGES.TensorDesc.FromString(content[offset + 8 : end])
    if tensor.dtype not in DTYPES or min(tensor.dims, default=0) < 0:
        raise DecodeError
    return Variable(DTYPES[tensor.dtype], tuple(tensor.dims)), end


def _require_declared(file: Path, name: str, found: Variable, program: Program) -> None:
    declared = program.variables[name]
    sizes = zip(declared.shape, found.shape, strict=False)
    fits = len(declared.shape) == len(found.shape) and all(wanted in (-1, size) for wanted, size in sizes)
    if str(declared.dtype) != str(found.dtype) or not fits:
        raise OnnxloopError(
            f"{file} does not match the program: parameter {name!r} is {found.dtype}{list(found.shape)} there, "
            f"but declared {declared.dtype}{list(declared.shape)}"
        )
