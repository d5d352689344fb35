"""The one form into which both file formats are read: blocks of ops that read and overwrite named variables.

Control flow is four ops, whose blocks use the variables around them directly:
`while` (slot `Condition`), `if` (slot `Cond`, a true and a false block), `recurrent` and `recurrent_grad`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto, helper

PIR = "pd_op."  # what the op types of Paddle 3 begin with
GRAD = "@GRAD"
EMPTY = "@EMPTY@"  # a gradient that nobody wants
DEEPEST = 24  # of blocks in blocks

Slots = dict[str | int, list[str]]  # the old format names its slots, and Paddle 3 counts them

# By their numbers in the old format and in parameter files.
DTYPES = {
    0: np.dtype("bool"),
    1: np.dtype("int16"),
    2: np.dtype("int32"),
    3: np.dtype("int64"),
    4: np.dtype("float16"),
    5: np.dtype("float32"),
    6: np.dtype("float64"),
    20: np.dtype("uint8"),
    21: np.dtype("int8"),
    22: helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16),
}


@dataclass(frozen=True)
class Variable:
    """As it is declared. That is only believed of inputs and parameters."""

    dtype: np.dtype | None
    shape: tuple[int, ...]  # -1 is unknown
    ragged: bool = False


@dataclass(eq=False)
class Op:
    type: str
    inputs: Slots
    outputs: Slots
    attrs: dict[str, Any] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    forward: Op | None = None  # of a gradient op
    differentiated: bool = False  # a gradient op that is needed belongs to it
    wanted: set[str] = field(default_factory=set)  # those of its results that are read

    @property
    def name(self) -> str:
        """Ops have no names, so they go by what they write."""
        results = [name for names in self.outputs.values() for name in names if name != EMPTY]
        return next((name for name in results if name in self.wanted), results[0] if results else self.type)

    @property
    def reads(self) -> set[str]:
        return {name for names in self.inputs.values() for name in names}

    @property
    def writes(self) -> set[str]:
        return {name for names in self.outputs.values() for name in names} - {EMPTY}


@dataclass(eq=False)
class Block:
    ops: list[Op]
    private: frozenset[str] = frozenset()  # declared here: they hide outer variables, and each run starts without them

    @property
    def reads(self) -> set[str]:
        return set().union(*(op.reads for op in self.ops)) - self.private

    @property
    def writes(self) -> set[str]:
        return set().union(*(op.writes for op in self.ops)) - self.private

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass
class Program:
    block: Block
    variables: dict[str, Variable]
    inputs: list[str]
    outputs: list[str]  # none in a training program
    parameters: list[str]


def copy(targets: Iterable[str], sources: Iterable[str]) -> Op:
    """Assigns them all at once."""
    return Op("copy", {"X": list(sources)}, {"Out": list(targets)})


def control(kind: str, slot: str, condition: str, blocks: list[Block]) -> Op:
    """A `while` or an `if`, which lists what its blocks touch: the lists in files are not reliable."""
    reads = set().union(*(block.reads for block in blocks))
    writes = set().union(*(block.writes for block in blocks))
    return Op(kind, {slot: [condition], "X": sorted(reads)}, {"Out": sorted(writes)}, blocks=blocks)
