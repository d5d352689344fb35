"""What is the same at every step leaves the loop.

loop { h = h + Exp(w) }   ->   e = Exp(w);  loop { h = h + e }
"""

from onnxloop.graph.loop import Loop
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import can_fail, is_pure
from onnxloop.passes.rewriting import Context


def hoist_invariants(loop: Loop, build: Builder, context: Context) -> None:
    for node in loop.body.live_nodes():
        if any(value.graph is loop.body for value in node.reads()):
            continue
        if not is_pure(node):
            context.declined(node, "it is random, or unknown and may have side effects")
        elif can_fail(node) and not loop.always_runs:
            context.declined(node, "it can fail, and the loop may run zero times")
        else:
            build.add(node)
            context.done(loop, "moved invariant work before the loop")
