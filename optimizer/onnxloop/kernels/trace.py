"""Runs the steps of a kernel's compilation, and shows the program after each to whoever dumps the IR."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from onnxloop.kernels.ir import Block, Program
from onnxloop.kernels.printer import program_text


@dataclass(frozen=True)
class Trace:
    dump: Callable[[str, Callable[[], str]], None] = lambda step, text: None
    prefix: str = ""

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def record(self, step: str, program: Program) -> Program:
        self.dump(self.prefix + step, partial(program_text, program))
        return program

    def record_source(self, name: str, text: str) -> None:
        self.dump(self.prefix + name, lambda: text)

    def run(self, program: Program, **steps: Callable[[Block], Block]) -> Program:
        """Applies each step to the program's body, in order."""
        for name, step in steps.items():
            program = self.record(name, replace(program, body=step(program.body)))
        return program


UNTRACED = Trace()
