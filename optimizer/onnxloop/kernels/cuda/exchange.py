"""The text by which the blocks of a team pass each other the results of a divided nest.

Each word holds a value and its turn. Turns alternate between two halves: a block is never more than one turn ahead.
A half has a word for each block, and then all positions of the first value, of the second, and so on.
"""

from collections.abc import Iterator

from onnxloop.graph.symbolic import Dim, at_most, product
from onnxloop.kernels.codegen.render import Renderer
from onnxloop.kernels.cuda.blocking import Team
from onnxloop.kernels.cuda.mapping import Spread
from onnxloop.kernels.ir import Nest, extent


class Turn:
    def __init__(self, out: Renderer, team: Team, nest: Nest):
        self.out, self.team, self.axes, self.values = out, team, nest.axes, [*dict.fromkeys(nest.values)]
        plan = nest.plan_as(Spread).exchange
        assert plan
        self.plan = plan
        self.positions = product(map(extent, nest.axes))
        self.words = team.blocks + len(self.values) * self.positions
        self.half = f"exchange + (blockIdx.x / {team.blocks} * 2 + turn % 2) * exchange_words"

    def _slot(self, number: int, flat: Dim = 0) -> str:
        return f"{self.half} + {self.out.dim(self.team.blocks + number * self.positions + flat)}"

    def begin(self) -> None:
        self.out.line("turn++;")
        if self.plan.roll_call:
            self.out.line(f"if (threadIdx.x == 0) publish({self.half} + member, turn, 0);")

    def publish(self) -> None:
        flat: Dim = 0
        for axis in self.axes:
            flat = flat * extent(axis) + axis.dim
        for number, value in enumerate(self.values):
            self.out.line(f"publish({self._slot(number, flat)}, turn, {self.out.scalar(value)});")

    def arrivals(self) -> Iterator[str]:
        """Yields each flat position that this thread receives, in a scope in which the values there are known."""
        out, threads, total = self.out, self.team.threads, self.out.dim(self.positions)
        kind, first, present = "int" if at_most(self.positions, 2**30) else "i64", out.fresh("first"), out.fresh("word")
        if self.plan.roll_call:
            out.line(f"Awaited {present}({self.half} + threadIdx.x, threadIdx.x < {self.team.blocks}, turn);")
        with out.scope(
            f"for ({kind} {first} = threadIdx.x; {first} < {total}; {first} += {self.plan.batch * threads})"
        ):
            flats = [out.define(kind, f"{first} + {number * threads}", "flat") for number in range(self.plan.batch)]
            words = {flat: [out.fresh("word") for _ in self.values] for flat in flats}
            for flat in flats:
                for number, word in enumerate(words[flat]):
                    out.line(f"Awaited {word}({self._slot(number)} + {flat}, {flat} < {total}, turn);")
            out.line(f"wait_for(turn, {', '.join(word for flat in flats for word in words[flat])});")
            for flat in flats:
                with out.scope(f"if ({flat} < {total})"):
                    out.known.update({v: f"{word}.value()" for v, word in zip(self.values, words[flat], strict=True)})
                    yield flat
        if self.plan.roll_call:
            out.line(f"wait_for(turn, {present});")
