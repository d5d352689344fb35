"""Puts a barrier before each statement that conflicts with an access since the last one."""

from collections.abc import Iterator
from dataclasses import replace

from onnxloop.kernels.cuda.ir import Barrier, Level, ThreadMapping, chain, level_inside, with_innermost
from onnxloop.kernels.cuda.launches import Launch
from onnxloop.kernels.cuda.races import Footprint, is_barrier, is_control_flow
from onnxloop.kernels.ir import Block, Branch, Nest, Statement, TileLoop


def place_barriers(launch: Launch) -> Launch:
    return replace(launch, body=_Placer(Level.GRID).block(launch.body), synchronized=True)


class _Placer:
    def __init__(self, level: Level):
        self.level, self.pending = level, Footprint()

    def block(self, block: Block) -> Block:
        return tuple(part for statement in block for part in self._statement(statement))

    def _statement(self, statement: Statement) -> Iterator[Statement]:
        if not is_control_flow(statement, self.level):
            yield from self._access(Footprint.of(statement))
            yield statement
            if is_barrier(statement):
                self.pending = Footprint()
            elif isinstance(statement, Nest) and statement.plan_as(ThreadMapping).all_gather:
                yield self._barrier()  # all threads must have read the slots before any of them moves on
        elif isinstance(statement, TileLoop) and (inside := level_inside(statement, self.level)) is not self.level:
            tile = chain(statement)[-1]
            yield with_innermost(statement, _Placer(inside)._body(tile, tile.body))
        else:
            if not isinstance(statement, Branch):  # here it is passed once, and inside the loop at every step
                yield from self._before(statement)
            yield from self._access(Footprint.of_header(statement))
            yield statement.with_bodies(lambda body: self._body(statement, body))

    def _body(self, statement: Statement, body: Block) -> Block:
        """It may not run at all, and that of a loop may run again."""
        before, body = self.pending, self.block(body)
        if not isinstance(statement, Branch):
            body += self._before(statement)
        self.pending |= before
        return body

    def _before(self, loop: Statement) -> Block:
        return (self._barrier(),) if self.pending.hazards(Footprint.of(loop)) else ()

    def _access(self, footprint: Footprint) -> Block:
        conflicts = self.pending.hazards(footprint) or self.pending.writes & footprint.writes
        barriers = (self._barrier(),) if conflicts else ()
        self.pending |= footprint
        return barriers

    def _barrier(self) -> Barrier:
        self.pending = Footprint()
        return Barrier(self.level)
