"""A loop becomes a loop over blocks of sqrt(T) steps. Its gradient then keeps one state a block, and one block's steps.

loop(T) { step }   ->   loop(T // K) { loop(K) { step } };  loop(T % K) { step }
"""

import math
from collections.abc import Sequence

from onnxloop.graph.clone import clone
from onnxloop.graph.ir import Graph, Node, Value, constant
from onnxloop.graph.loop import Loop
from onnxloop.graph.scalar import FLOAT64, INT32
from onnxloop.graph.symbolic import Dim, at_most, maximum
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
    count, length, left = _block_sizes(steps, build)
    done, heads, tails = count * length, [], []
    for source, _ in loop.slices:
        rows = Term(source, build).reshape((done + left, *source.shape[1:]))
        head, tail = build.node("Split", [rows.value, build.vector([done, left])], 2, axis=0)
        heads.append(rows.of(head).reshape((count, length, *source.shape[1:])).value)
        tails.append(tail)

    blocks = Loop(build.size(count), Graph(build.opset), f"{loop.name}.blocks")
    blocks.graph = build.graph
    states = [blocks.add_carry(carry.initial, carry.current.name) for carry in loop.carries]
    sources = [blocks.add_slice(head) for head in heads]
    infer(blocks)
    first = blocks.step_symbol.dim * length
    block = _some_steps(loop, first, length, [state.current for state in states], sources, Builder(blocks.body))
    for state, carry in zip(states, block.carries, strict=True):
        blocks.set_next(state.current, carry.final)
    stacks = [blocks.add_stack(stack.stacked) for stack in block.stacks]
    after(blocks, build)

    rest = _some_steps(loop, done, left, [state.final for state in states], tails, build)
    rest.name = f"{loop.name}.rest"
    for carry, last in zip(loop.carries, rest.carries, strict=True):
        carry.final.replace_with(last.final)
    for (element, stacked), most, others in zip(loop.stacks, stacks, rest.stacks, strict=True):
        joined = Term(most, build).reshape((done, *element.shape)).op("Concat", others.stacked, axis=0)
        stacked.replace_with(joined.reshape(stacked.shape).value)


def _block_sizes(steps: Dim, build: Builder) -> tuple[Dim, Dim, Dim]:
    """The number of blocks, their length, and the steps that are left."""
    if isinstance(steps, int):
        length = math.isqrt(steps)
        return steps // length, length, steps % length
    # By way of floats each is a plain symbol, and in int32 their products provably do not overflow.
    total = Term(build.cast(build.size(steps), FLOAT64), build)
    root = total.op("Sqrt").op("Floor").op("Max", 1)
    count = (total / root).op("Floor")
    sizes = [size.cast(INT32).value.symbol(None).dim for size in (count, root, total - count * root)]
    return maximum(sizes[0], 0), maximum(sizes[1], 1), maximum(sizes[2], 0)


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
