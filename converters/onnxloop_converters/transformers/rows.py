"""Tensors with a row for each sequence. Nothing here relies on a size, since a loop's states grow."""

from onnxloop.graph.ir import Value, constant
from onnxloop.ops.builder import Builder


def length_of(build: Builder, tokens: Value) -> Value:
    return build.op("Gather", build.op("Shape", tokens), constant(1))


def columns(build: Builder, x: Value, start: int, end: Value | int) -> Value:
    last = constant([end]) if isinstance(end, int) else build.unsqueeze(end, [0])
    return build.op("Slice", x, constant([start]), last, constant([1]))


def row_numbers(build: Builder, x: Value) -> Value:
    return build.op("Range", constant(0), build.op("Gather", build.op("Shape", x), constant(0)), constant(1))


def repeat_rows(build: Builder, x: Value, count: int, rank: int) -> Value:
    """Each row `count` times in succession."""
    if count == 1:
        return x
    spread = build.op("Expand", build.unsqueeze(x, [1]), constant([1, count, *[1] * (rank - 1)]))
    return build.op("Reshape", spread, build.op("Mul", build.op("Shape", x), constant([count, *[1] * (rank - 1)])))
