"""A counted loop that only runs another one, and passes its states through, becomes that loop with more steps.

loop(12) { loop(8) { h = f(h) } }   ->   loop(96) { h = f(h) }
"""

from onnxloop.graph.loop import Carry, Loop
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context, after


def flatten_nest(outer: Loop, build: Builder, context: Context) -> None:
    nodes = outer.body.live_nodes()
    if len(nodes) != 1 or not isinstance(inner := nodes[0], Loop):
        return
    if not (outer.counted and inner.counted and inner.always_runs):
        return
    loops = outer, inner
    if any(loop.slices or loop.stacks or loop.index.users or loop.count.users for loop in loops):
        return
    if not build.sees(inner.trips):
        return
    carries = [_threaded(outer, inner, carry) for carry in inner.carries]
    if len(carries) != len(outer.carries) or {carry and carry.final for carry in carries} != set(outer.outputs[1:]):
        return
    inner.update(limit=build.size(outer.trips * inner.trips), carries=[carry for carry in carries if carry])
    inner.name = outer.name
    after(inner, build)
    outer.remove()
    context.done(inner, "undid a partial unrolling")


def _threaded(outer: Loop, inner: Loop, carry: Carry) -> Carry | None:
    """The inner carry, with the start and the result of the outer one that it continues."""
    for around in outer.carries:
        continues = carry.initial is around.current and inner.inputs.count(around.current) == 1
        unread = not carry.current.users and not around.current.users
        if around.next is carry.final and (unread or (continues and list(around.current.users) == [inner])):
            return carry._replace(initial=around.initial, final=around.final)
    return None
