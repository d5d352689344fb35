"""Reads the arrays of a `.pdparams` pickle. The names in it only ever stand for the inert classes here."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from onnxloop.errors import OnnxloopError, one_line
from onnxloop.io.files import read_bytes

_NAMES = "StructuredToParameterName@@"  # from a layer's keys to the program's names


class _Call:
    """What would have been built: the arguments of the call, and the state that was then set."""

    def __init__(self, *arguments: Any):
        self.arguments, self.state = arguments, ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Array(_Call):
    def array(self) -> np.ndarray:
        if self.state:
            _, shape, dtype, column_major, data = self.state
        else:  # protocol 5
            data, dtype, shape, order = self.arguments
            column_major = order == "F"
        data = data.arguments[0] if isinstance(data, _Call) else data
        data = data.encode("latin1") if isinstance(data, str) else data
        flat = np.frombuffer(data, np.dtype(dtype.state[1] + dtype.arguments[0]))
        return flat.astype(flat.dtype.newbyteorder("="), copy=False).reshape(shape, order="F" if column_major else "C")


_STAND_INS = {
    **dict.fromkeys(["numpy.core.multiarray._reconstruct", "numpy.core.numeric._frombuffer"], _Array),
    **dict.fromkeys(["numpy.ndarray", "numpy.dtype", "numpy.core.multiarray.scalar", "_codecs.encode"], _Call),
    **dict.fromkeys(["builtins.tuple", "__builtin__.tuple"], tuple),
    "collections.OrderedDict": dict,
}


class _Unpickler(pickle._Unpickler):  # the one in C allocates whatever a damaged index asks for
    def find_class(self, module: str, name: str) -> Any:
        if (stand_in := _STAND_INS.get(f"{module.replace('._core', '.core')}.{name}")) is None:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only arrays are read")
        return stand_in


def read_pickled_arrays(file: Path) -> dict[str, np.ndarray]:
    stream = io.BytesIO(read_bytes(file))
    try:
        entries = _Unpickler(stream, encoding="latin1").load()
        names = entries.get(_NAMES, {})
        # `paddle.save` writes a tensor as its name and its array.
        pairs = [entry if isinstance(entry, tuple) else (names.get(key, key), entry) for key, entry in entries.items()]
        return {name: entry.array() for name, entry in pairs if isinstance(entry, _Array)}
    except Exception as error:  # a damaged pickle can raise anything
        cause = "it is too short" if isinstance(error, EOFError) else one_line(error) or type(error).__name__
        raise OnnxloopError(f"cannot read the parameters in {file}: {cause}") from error
