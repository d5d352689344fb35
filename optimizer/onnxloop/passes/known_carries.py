"""A carry whose values at all steps are known before the loop becomes a sliced input.

loop(slice x) { y = row - last; next last = row }   ->   loop(slice x, slice Concat(last0, x)[:-1]) { y = row - last }
"""

from onnxloop.graph.ir import Value, constant
from onnxloop.graph.loop import UNLIMITED, Carry, Loop
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import is_pure
from onnxloop.passes.rewriting import Context


def slice_known_carries(loop: Loop, build: Builder, context: Context) -> None:
    sources = {part.element: part.source for part in loop.slices}
    if carry := next((c for c in loop.carries if c.next in sources and loop.keeps_shape(c)), None):
        solve(loop, carry, sources[carry.next], build)
        context.done(loop, "sliced a carry that only delays an input")
    elif loop.counted and not any(carry.current.users for carry in loop.carries):
        _free_last_values(loop, build, context)


def _free_last_values(loop: Loop, build: Builder, context: Context) -> None:
    """Results that every step overwrites need only the last step."""
    if not loop.carries or loop.stacks or not loop.always_runs or loop.trips == 1 or not is_pure(loop):
        return
    last = loop.trips - 1
    loop.index.replace_with(build.size(last))
    loop.count.replace_with(build.size(loop.trips))
    ends = [part._replace(source=build.slice(part.source, 0, last, last + 1)) for part in loop.slices]
    loop.update(limit=constant(1), slices=ends)
    context.done(loop, "kept only the last step of a loop that carries nothing")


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
