"""A body stops capturing a tensor of which it needs only the shape or a small part, so that it is released earlier.

x = f(...);  If(c) { Shape(x) }   ->   x = f(...);  s = Shape(x);  If(c) { s }
"""

from onnxloop.graph.branch import is_if
from onnxloop.graph.ir import Graph, Node
from onnxloop.graph.loop import Loop
from onnxloop.memory.liveness import reads_shape_only, users_inside
from onnxloop.ops.builder import Builder
from onnxloop.ops.failure import can_fail
from onnxloop.passes.loops.zero_steps import copy_if_it_runs, has_stand_ins
from onnxloop.passes.rewriting import Context, size_of

_FEWEST_ELEMENTS = 1024
_LEAST_SAVING = 4  # times


def release_captures(node: Node, build: Builder, context: Context) -> None:
    if not (isinstance(node, Loop) or is_if(node)):
        return
    for value in dict.fromkeys(value for body in node.bodies for value in body.captures()):
        if not value.producer or value in node.inputs or value.shape is None or size_of(value) < _FEWEST_ELEMENTS:
            continue
        readers = [user for user in users_inside(value, node) if isinstance(user, Node) and _can_leave(user, node)]
        if len(readers) < len(users_inside(value, node)):
            continue
        if sum(size_of(reader.output) for reader in readers) * _LEAST_SAVING > size_of(value):
            continue
        for reader in readers:
            if isinstance(node, Loop) and can_fail(reader):
                reader.replace_with(*copy_if_it_runs(node, reader, build))
            else:
                build.add(reader)
        context.done(node, "stopped capturing a tensor of which only the shape or a part is read")


def _can_leave(reader: Node, holder: Node) -> bool:
    if not (reads_shape_only(reader) or (reader.op in ("Gather", "Slice") and not reader.domain)):
        return False
    scope: Graph = reader.graph
    if scope.parent is not holder or any(map(scope.defines, reader.inputs)) or scope.outer_shape(reader.output) is None:
        return False
    return not can_fail(reader) or (isinstance(holder, Loop) and has_stand_ins(holder, reader))
