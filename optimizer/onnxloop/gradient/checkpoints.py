"""A loop becomes a loop over blocks of sqrt(T) steps. Its gradient then keeps one state a block, and one block's steps.

loop(T) { step }   ->   loop(T // K) { loop(K) { step } };  loop(T % K) { step }
"""

from collections.abc import Sequence

from onnxloop.graph.clone import clone
from onnxloop.graph.ir import Graph, Node, Value, constant
from onnxloop.graph.loop import Loop
from onnxloop.graph.scalar import FLOAT32, INT64
from onnxloop.graph.symbolic import Dim, at_most, floordiv, maximum
from onnxloop.ops.builder import Builder
from onnxloop.ops.infer import infer
from onnxloop.ops.table import is_pure
from onnxloop.ops.terms import Term
from onnxloop.passes.rewriting import after

_FEWEST_STEPS = 8


def run_in_blocks(loop: Node, build: Builder) -> None:
    """A loop with an early exit stays, to count the steps."""
    if not isinstance(loop, Loop) or not is_pure(loop):  # random numbers have to be saved for every step anyway
        return
    if at_most(steps := loop.trips, _FEWEST_STEPS):
        return
    if any(loop.body.outer_shape(stack.element) is None for stack in loop.stacks):
        return
    after(loop, build)
    length = maximum(_square_root(steps, build), 1)
    count = floordiv(steps, length)
    done, left = count * length, maximum(steps - count * length, 0)

    def rows(x: Value, start: Dim, end: Dim, *shape: Dim) -> Value:
        return Term(build.slice(x, 0, start, end), build).reshape((*shape, *x.shape[1:])).value

    blocks = Loop(build.size(count), Graph(build.opset), f"{loop.name}.blocks")
    blocks.graph = build.graph
    states = [blocks.add_carry(carry.initial, carry.current.name) for carry in loop.carries]
    sources = [blocks.add_slice(rows(part.source, 0, done, count, length)) for part in loop.slices]
    infer(blocks)
    first = blocks.step_symbol.dim * length
    block = _some_steps(loop, first, length, [state.current for state in states], sources, Builder(blocks.body))
    for state, carry in zip(states, block.carries, strict=True):
        blocks.set_next(state.current, carry.final)
    stacks = [blocks.add_stack(stack.stacked) for stack in block.stacks]
    after(blocks, build)

    sources = [rows(part.source, done, steps, left) for part in loop.slices]
    rest = _some_steps(loop, done, left, [state.final for state in states], sources, build)
    rest.name = f"{loop.name}.rest"
    for carry, last in zip(loop.carries, rest.carries, strict=True):
        carry.final.replace_with(last.final)
    for (element, stacked), most, others in zip(loop.stacks, stacks, rest.stacks, strict=True):
        joined = Term(most, build).reshape((done, *element.shape)).op("Concat", others.stacked, axis=0)
        stacked.replace_with(joined.reshape(stacked.shape).value)


def _square_root(steps: Dim, build: Builder) -> Dim:
    if isinstance(steps, int):
        return int(steps**0.5)
    root = build.cast(build.op("Sqrt", build.cast(build.size(steps), FLOAT32)), INT64).item
    assert root is not None
    return root


def _some_steps(
    loop: Loop, first: Dim, count: Dim, initials: Sequence[Value], sources: Sequence[Value], build: Builder
) -> Loop:
    part = clone(loop, {})
    assert isinstance(part, Loop)
    part.graph = build.graph
    part.update(
        limit=build.size(count),
        condition=constant(True, bool),
        proceed=constant(True, bool),
        carries=[carry._replace(initial=initial) for carry, initial in zip(part.carries, initials, strict=True)],
        slices=[piece._replace(source=source) for piece, source in zip(part.slices, sources, strict=True)],
    )
    step = Builder(part.body).op("Add", part.index, build.size(first))
    part.index.replace_with(step, keep=step.inputs)
    after(part, build)
    return part
