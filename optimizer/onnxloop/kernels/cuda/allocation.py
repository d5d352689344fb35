"""Gives each buffer of a launch its memory: a thread's, a block's, or global memory that the host passes in."""

from dataclasses import replace

from onnxloop.analysis.machine import GPU
from onnxloop.graph.symbolic import estimate
from onnxloop.kernels.cuda.ir import ONE_THREAD, Allocate, Space, chain, with_innermost
from onnxloop.kernels.cuda.launches import Launch
from onnxloop.kernels.ir import Block, Buffer, Program, Statement, TileLoop
from onnxloop.kernels.transforms.tiling import allocation_scopes


def allocate(program: Program) -> Program:
    scopes = {buffer: scope for buffer, scope in allocation_scopes(program.body).items() if scope}

    def visit(statement: Statement) -> Statement:
        if isinstance(statement, TileLoop) and statement.plan == ONE_THREAD:
            tile = chain(statement)[-1]
            own = tuple(buffer for buffer in tile.buffers if scopes.get(buffer) is tile)
            return with_innermost(statement, (Allocate(Space.LOCAL, own), *tile.body)) if own else statement
        inside = statement.with_bodies(lambda body: map(visit, body))
        if not isinstance(inside, Launch):
            return inside
        of_blocks = [b for b in statement.buffers if b in scopes and scopes[b].plan != ONE_THREAD]
        arguments = tuple(buffer for buffer in statement.buffers if buffer not in scopes)
        return replace(inside, body=(*_in_shared_memory(of_blocks), *inside.body), arguments=arguments)

    return replace(program, setup=tuple(map(visit, program.setup)), body=tuple(map(visit, program.body)))


def _in_shared_memory(buffers: list[Buffer]) -> Block:
    """The smallest first. The host finds room for the rest."""
    fixed, others, offsets = [], [], [0]
    for buffer in sorted(buffers, key=lambda buffer: estimate(buffer.bytes)):
        if isinstance(size := buffer.bytes, int) and offsets[-1] + size <= GPU.shared_bytes:
            fixed.append(buffer)
            offsets.append(offsets[-1] + -(-size // GPU.vector_bytes) * GPU.vector_bytes)
        else:
            others.append(buffer)
    both = Allocate(Space.SHARED, tuple(fixed), tuple(offsets)), Allocate(Space.DYNAMIC, tuple(others))
    return tuple(allocation for allocation in both if allocation.allocated)
