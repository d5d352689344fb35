"""A counted loop of at most one step is no loop; with `Settings.unroll`, nor is any whose trip count is known.

loop(3; slice x) { h = f(h, row); stack h }   ->   h1 = f(h0, x[0]); h2 = f(h1, x[1]); ...; Concat(h1, h2, h3)
"""

from onnxloop.graph.clone import clone
from onnxloop.graph.ir import Value, constant
from onnxloop.graph.loop import Loop
from onnxloop.graph.symbolic import symbols
from onnxloop.ops.builder import Builder
from onnxloop.passes.rewriting import Context

MOST_NODES = 500_000  # that all unrolled loops of a model may make together


def unroll_single_step(loop: Loop, build: Builder, context: Context) -> None:
    if loop.trips in (0, 1):
        _unroll(loop, build, context)


def unroll(loop: Loop, build: Builder, context: Context) -> None:
    (_unroll if context.settings.unroll else unroll_single_step)(loop, build, context)


def _unroll(loop: Loop, build: Builder, context: Context) -> None:
    trips = loop.trips
    root, step_nodes = loop.graph.scopes()[-1], 1 + sum(1 for _ in loop.body.walk())
    if not isinstance(trips, int):
        context.declined(loop, "the number of steps is only known at run time")
    elif trips > 1 and root.unrolled_nodes + trips * step_nodes > MOST_NODES:
        context.declined(loop, f"{trips} steps would make too many nodes")
    elif any(value.array is None for value in loop.body.spare):
        context.declined(loop, "the body has sparse initializers")
    elif not trips and not all(_has_empty_form(stack.stacked, build) for stack in loop.stacks):
        context.declined(loop, "it runs zero times, and the shape of an output is unknown")
    else:
        root.unrolled_nodes += trips * step_nodes
        context.done(loop, "unrolled the loop")
        loop.replace_with(constant(trips), *_steps(loop, trips, build))


def _has_empty_form(value: Value, build: Builder) -> bool:
    known = value.shape is not None and value.dtype is not None and value.dtype.kind != "O"
    return known and build.sees(*value.shape) and all(s.origin[0] is not value for s in symbols(*value.shape))


def _steps(loop: Loop, trips: int, build: Builder) -> list[Value]:
    carries, stacks = loop.carries, loop.stacks
    states = [carry.initial for carry in carries]
    rows: list[list[Value]] = [[] for _ in stacks]
    for step in range(trips):
        twins: dict[Value, Value] = {loop.index: constant(step)}
        twins |= {carry.current: state for carry, state in zip(carries, states, strict=True)}
        twins |= {element: build.op("Gather", source, constant(step)) for source, element in loop.slices}
        for node in loop.body.live_nodes():
            build.add(clone(node, twins))
        states = [twins.get(carry.next, carry.next) for carry in carries]
        for row, (element, _) in zip(rows, stacks, strict=True):
            row.append(build.unsqueeze(twins.get(element, element), [0]))
    return states + [
        build.concat(row, 0) if row else build.full(stacked.shape, 0, stacked.dtype)
        for row, (_, stacked) in zip(rows, stacks, strict=True)
    ]
