"""A result that every step overwrites without reading it is computed once.

loop(T; slice x) { next y = f(row) }        ->   f(x[T - 1])
loop { h = f(h); next y = Exp(h) }          ->   Exp(loop { h = f(h) })
"""

from onnxloop.graph.ir import constant
from onnxloop.graph.loop import Carry, Loop
from onnxloop.ops.builder import Builder
from onnxloop.ops.elementwise import is_elementwise
from onnxloop.ops.table import is_pure
from onnxloop.passes.rewriting import Context, after


def _overwritten(loop: Loop) -> list[Carry]:
    unread = [carry for carry in loop.carries if not carry.current.users and carry.final.users]
    return unread if loop.always_runs and loop.trips != 1 else []


def keep_last_step(loop: Loop, build: Builder, context: Context) -> None:
    if loop.carries and _overwritten(loop) == loop.carries and loop.counted and not loop.stacks and is_pure(loop):
        last = loop.trips - 1
        loop.index.replace_with(build.size(last))
        loop.count.replace_with(build.size(loop.trips))
        ends = [part._replace(source=build.slice(part.source, 0, last, last + 1)) for part in loop.slices]
        loop.update(limit=constant(1), slices=ends)
        context.done(loop, "kept only the last step of a loop that carries nothing")


def finish_last_values(loop: Loop, build: Builder, context: Context) -> None:
    limit = loop.limit
    keep_last_step(loop, build, context)
    for carry in _overwritten(loop) if loop.limit is limit else ():
        node = carry.next.producer
        if not node or node.graph is not loop.body or carry.next.outputs or loop.body.outputs.count(carry.next) > 1:
            continue
        source, *others = node.inputs or [carry.next]
        if others or not is_elementwise(node) or source.dtype != carry.next.dtype or source.shape != carry.next.shape:
            continue
        loop.set_next(carry.current, source)
        (result,) = after(loop, build).like(node, [carry.final])
        carry.final.replace_with(result, keep=result.inputs)
        context.done(loop, "finished a result once, after the last step")
        return
