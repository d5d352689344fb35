"""What beam searches share."""

from onnxloop.graph.ir import Value
from onnxloop.ops.builder import Builder
from onnxloop_converters.toolkit.control import scan
from onnxloop_converters.toolkit.tensors import as_int64, iota, shape_of, with_shape


def gather_tree(build: Builder, words: Value, parents: Value) -> Value:
    """Follows each beam back from the last step. Both tensors are [steps, batch, beams]."""

    def step(inside: Builder, beams: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        word, parent = (inside.op("GatherElements", row, beams[0], axis=1) for row in rows)
        return [with_shape(inside, parent, beams[0].shape)], [word]

    _, batch, width = shape_of(words)
    start = build.expand(iota(build, width), (batch, width))
    return scan(build, [start], [words, as_int64(build, parents)], step, reverse=True)[1][0]
