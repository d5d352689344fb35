"""Each weight once, though an export repeats them in each file, and stores tied ones a second time transposed.

Gather(E, ids), MatMul(x, transposed copy of E)   ->   Gather(E, ids), Gemm(x, E, transB=1)
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from onnxloop.graph.extents import extent_of
from onnxloop.graph.ir import Constant, Graph, Node, Stored, Value, Weight, is_plain
from onnxloop.ops.builder import Builder
from onnxloop.ops.layout import permutation
from onnxloop.passes.rewriting import Context, sweep

_ROWS_AT_ONCE = 64


def share_weights(graph: Graph, context: Context) -> None:
    _share_stored(graph)
    tables = {node.inputs[0]: None for node in graph.walk() if node.op == "Gather" and _is_matrix(node.inputs[0])}
    tied: dict[Value, Value | None] = {}

    def read_table(node: Node, build: Builder, _: Context) -> None:
        # The output layer is the only product that is applied to one position, and so to a matrix.
        if node.op != "MatMul" or node.domain or not _is_one_position(node.inputs[0]):
            return
        x, matrix = node.inputs
        if matrix not in tied:
            tied[matrix] = next((table for table in tables if _is_transposed(matrix, table)), None)
        if table := tied[matrix]:
            node.replace_with(build.op("Gemm", x, table, transB=1))

    sweep(graph, read_table, context)


def _is_one_position(x: Value) -> bool:
    return len(x.shape or ()) == 2


def _is_matrix(value: Value) -> bool:
    return isinstance(value, Weight) and value.rank == 2 and is_plain(value.dtype) and value.dtype.kind == "f"


def _is_transposed(matrix: Value, table: Value) -> bool:
    if turn := matrix.made_by("Transpose"):
        return turn.inputs[0] is table and permutation(turn) == [1, 0]
    if not _is_matrix(matrix) or (matrix.dtype, matrix.shape) != (table.dtype, table.shape[::-1]):
        return False
    a, b = _bits(matrix), _bits(table).T
    return all(
        np.array_equal(a[i : i + _ROWS_AT_ONCE], b[i : i + _ROWS_AT_ONCE]) for i in range(0, len(a), _ROWS_AT_ONCE)
    )


def _bits(weight: Value) -> np.ndarray:
    unsigned = f"u{weight.dtype.itemsize}"
    if isinstance(weight, Constant):
        return weight.array.view(unsigned)
    assert isinstance(weight, Stored)
    file, offset, _ = extent_of(weight.source)
    return np.memmap(file, unsigned, "r", offset, weight.shape)


def _share_stored(graph: Graph) -> None:
    """The passes share equal constants, but do not read what lies on disk."""
    alike: dict[Hashable, list[Stored]] = defaultdict(list)
    for weight in dict.fromkeys(value for node in graph.walk() for value in node.inputs):
        if isinstance(weight, Stored):
            alike[weight.dtype, weight.shape].append(weight)
    for weights in alike.values():
        first: dict[bytes, Stored] = {}
        for weight in weights if len(weights) > 1 else ():
            digest = hashlib.sha256()
            for chunk in extent_of(weight.source).chunks():
                digest.update(chunk)
            weight.replace_with(first.setdefault(digest.digest(), weight))
