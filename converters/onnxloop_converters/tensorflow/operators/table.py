"""The table that the modules of this package fill."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxloop.graph.ir import Value
from onnxloop.graph.scalar import INT32
from onnxloop.ops.table import known_ints
from onnxloop_converters.blocks.table import Table
from onnxloop_converters.tensorflow.schema import dtype_of

Attrs = dict[str, Any]
TABLE = Table("TensorFlow")
TAKE_ARRAYS: set[str] = set()
register = TABLE.register


def register_for_arrays(*ops: str) -> Callable[[Any], Any]:
    TAKE_ARRAYS.update(ops)
    return register(*ops)


def type_attr(attrs: Attrs, name: str, default: np.dtype = INT32) -> np.dtype:
    return dtype_of(attrs[name]) if name in attrs else default


def known_int(value: Value) -> int:
    (number,) = known_ints(value)
    return number
