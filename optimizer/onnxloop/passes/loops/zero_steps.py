"""Work that leaves a loop must not fail where the loop takes no step."""

from collections.abc import Sequence

from onnxloop.graph.ir import Node, Value, constant, is_plain
from onnxloop.graph.loop import Loop
from onnxloop.graph.symbolic import Shape
from onnxloop.ops.builder import Branch, Builder


def has_stand_ins(loop: Loop, node: Node) -> bool:
    """Whether zeros in the shapes of its outputs can be made before the loop."""
    outside = Builder(loop.graph)
    return all(x and is_plain(x.dtype) and x.shape is not None and outside.sees(*x.shape) for x in node.outputs)


def takes_a_step(loop: Loop, build: Builder) -> Value:
    runs = build.op("Greater", loop.limit, constant(0))
    return runs if loop.condition.item == 1 else build.op("And", loop.condition, runs)


def if_it_runs(loop: Loop, node: Node, compute: Branch, build: Builder, rows: Shape = ()) -> Sequence[Value]:
    """What `compute` builds for the outputs of `node`, with `rows` as leading axes; after no step, zeros."""
    runs = takes_a_step(loop, build)
    return build.choose(runs, compute, lambda inside: [inside.full(rows + x.shape, 0, x.dtype) for x in node.outputs])


def copy_if_it_runs(loop: Loop, node: Node, build: Builder) -> Sequence[Value]:
    return if_it_runs(loop, node, lambda inside: inside.like(node, node.inputs), build)
