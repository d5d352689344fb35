"""A carry whose values at all steps are known before the loop becomes a sliced input.

loop(slice x) { y = row - last; next last = row }   ->   loop(slice x, slice Concat(last0, x)[:-1]) { y = row - last }
"""

from onnxloop.graph.ir import Value, constant
from onnxloop.graph.loop import UNLIMITED, Carry, Loop
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context


def slice_known_carries(loop: Loop, build: Builder, context: Context) -> None:
    sources = {part.element: part.source for part in loop.slices}
    if carry := next((c for c in loop.carries if c.next in sources and loop.keeps_shape(c)), None):
        solve(loop, carry, sources[carry.next], build)
        context.done(loop, "sliced a carry that only delays an input")


def solve(loop: Loop, carry: Carry, rows: Value, build: Builder) -> Value:
    """Remove a carry that keeps its shape, given its value after each step. Returns that value inside the body."""
    start = build.unsqueeze(carry.initial, [0])
    ends = rows if loop.always_runs else build.concat([start, build.slice(rows, 0, -1, UNLIMITED)], 0)
    carry.final.replace_with(build.op("Gather", ends, constant(-1)))
    loop.remove_carry(carry.current)
    carry.current.replace_with(loop.add_slice(build.slice(build.concat([start, rows], 0), 0, 0, loop.trips)))
    row = loop.add_slice(rows)
    if carry.next.producer and carry.next.graph is loop.body:
        carry.next.replace_with(row)
    return row
