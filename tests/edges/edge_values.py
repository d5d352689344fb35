"""The edge values that both frameworks are recorded on, and how a recording is kept. It needs only NumPy.

A case is one model of many operators, for one group of inputs and one type. Each row of an input is one trial.
"""

import io
import itertools
import tarfile
from pathlib import Path

import numpy as np

INF, NAN = np.inf, np.nan
TYPES = ("float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")
_SIZES = [0, 1e-30, 1e-6, 1e-3, 0.1, 0.5 - 2**-25, 0.5, 0.999, 1, 1.001, 1.5, 2.5, 3, 4, 6, 9, 15, 20, 50, 80, 89, 100]
_SIZES += [710, 2**23 + 1, 1e10, 1e30, INF]
_FLOAT_ROWS = [
    [1, 3, 3, 1],
    [2, 2, 2, 2],
    [-2.5, 0.5, 4, -7],
    [0.0, -0.0, 0.0, -0.0],
    [-0.0, 0.0, -1, 1],
    [-0.0] * 4,
    [INF, 1, INF, 2],
    [1, -INF, 2, -INF],
    [-INF, 0, INF, 1],
    [INF] * 4,
    [-INF] * 4,
    [NAN, 1, 3, 2],
    [1, NAN, 3, 2],
    [1, 3, 2, NAN],
    [INF, NAN, -INF, NAN],
    [NAN] * 4,
    [-80, 0, -20, -50],
    [1000, 999, -1000, 0],
    [1e-30, 1e-30, 2e-30, 1e-30],
    [1e30, 1e30, 2e30, 1e30],
]


def _integers(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return sorted({low, low + 1, high - 1, high, *(n for n in (-7, -2, -1, 0, 1, 2, 3, 7) if n >= low)})


def _integer_rows(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[1, 3, 3, 1], [2, 2, 2, 2], [0, 0, 0, 0], [-7, 2, -1, -1], [high - 1, high, high - 2, high]]
    rows += [[low + 1, low, low + 2, low], [low, high, 0, 1], [high - 2, 1, 0, 0], [high // 3, 7, 5, 3]]
    return [row for row in rows if min(row) >= low]


def _pairs(dtype):
    """`divisor` and `exponent` are `y`, but for the integers at which the frameworks stop."""
    floats = [0.0, -0.0, INF, -INF, NAN, 1, -1, 0.1, 2.5, -2.5, 3, 1e-30, 1e30]
    values = {"f": floats, "b": [False, True]}.get(dtype.kind) or _integers(dtype)
    x, y = np.array(list(itertools.product(values, values)), dtype).T
    divisor = exponent = np.ones_like(y) if dtype.kind == "b" else y
    if dtype.kind in "iu":
        divisor = np.where((y == 0) | ((y == -1) & (x == np.iinfo(dtype).min)), 5, y).astype(dtype)
        exponent = np.where((y < 0) | (y > 7), 21, y).astype(dtype)
    return {"x": x, "y": y, "divisor": divisor, "exponent": exponent}


def feeds(group, dtype):
    """The feeds of "unary", "binary" or "rows". Long rows reach the frameworks' vectorized code."""
    dtype = np.dtype(dtype)
    with np.errstate(over="ignore"):
        if group == "binary":
            return [_pairs(dtype)]
        if group == "unary":
            floats = [NAN, *(sign * float(size) for size in _SIZES for sign in (1, -1))]
            return [{"x": np.array({"f": floats, "b": [False, True]}.get(dtype.kind) or _integers(dtype), dtype)}]
        flags = [[0, 0, 0, 0], [0, 1, 1, 0], [1, 1, 1, 1]]
        rows = np.array({"f": _FLOAT_ROWS, "b": flags}.get(dtype.kind) or _integer_rows(dtype), dtype)
        return [{"x": rows}, {"x": np.repeat(rows, 9, axis=1)}]


def together_and_alone(run, feed):
    """Each output for all rows at once, and for one row at a time: vector and scalar code often differ."""
    alone = [run({name: x[row : row + 1] for name, x in feed.items()}) for row in range(len(feed["x"]))]
    return [(y, np.concatenate([np.atleast_1d(ys[k]) for ys in alone])) for k, y in enumerate(run(feed))]


def tables(run, labels, group, dtype):
    """The files that hold what `run` gives. `labels` name its outputs."""
    files = {}
    for number, feed in enumerate(feeds(group, dtype)):
        arrays = {f"in:{name}": x for name, x in feed.items()}
        for k, (together, alone) in enumerate(together_and_alone(run, feed)):
            arrays.update({f"together:{labels[k]}": together, f"alone:{labels[k]}": alone})
        stream = io.BytesIO()
        np.savez(stream, **arrays)
        files[f"data{number}.npz"] = stream.getvalue()
    return files


def write_archive(name, record):
    """`record(group, dtype)` gives the files of a case, or none."""
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz") as archive:
        for group, dtype in itertools.product(("unary", "binary", "rows"), TYPES):
            for path, content in record(group, dtype).items():
                member = tarfile.TarInfo(f"{group}_{dtype}/{path}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
