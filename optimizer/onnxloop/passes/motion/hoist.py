"""What is the same at every step leaves the loop.

loop { h = h + Exp(w) }   ->   e = Exp(w);  loop { h = h + e }
"""

from onnxloop.graph.loop import Loop
from onnxloop.ops.builder import Builder
from onnxloop.ops.failure import can_fail
from onnxloop.ops.table import is_pure, operator_of
from onnxloop.passes.loops.zero_steps import copy_if_it_runs, has_stand_ins
from onnxloop.passes.rewriting import Context


def hoist_invariants(loop: Loop, build: Builder, context: Context) -> None:
    for node in loop.body.live_nodes():
        if any(value.graph is loop.body for value in node.reads()):
            continue
        if not is_pure(node):
            context.declined(node, "it is random, or unknown and may have side effects")
        elif loop.always_runs or not can_fail(node):
            build.add(node)
            context.done(loop, "moved invariant work before the loop")
        elif node.bodies or operator_of(node).can_fail(node) or not has_stand_ins(loop, node):
            context.declined(node, "it can fail, and the loop may run zero times")
        else:  # only its shapes are in doubt
            node.replace_with(*copy_if_it_runs(loop, node, build))
            context.done(loop, "moved invariant work before the loop")
