"""The one record that every command returns, and that the terminal, JSON and HTML views show."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from onnx import ModelProto

from onnxloop import external
from onnxloop.journal import Entry
from onnxloop.protos import stored_tensors, usual_nodes
from onnxloop.provider.placement import Placement

if TYPE_CHECKING:
    from onnxloop.passes.census import LoopFacts
    from onnxloop.passes.footprint import Footprint
    from onnxloop.passes.history import LoopHistory


class Status(StrEnum):
    OK = "ok"
    BAD_INPUT = "bad input"
    CHECK_FAILED = "check failed"
    GATE_MISSED = "gate missed"
    FAULT = "internal error"


@dataclass(frozen=True)
class Summary:
    """Counts over the main graph and its subgraphs; not a kernel's function, nor a branch for unusual inputs."""

    nodes: int
    loops: int
    branches: int
    constant_bytes: int

    @classmethod
    def of(cls, model: ModelProto) -> "Summary":
        operators = [node.op_type for node in usual_nodes(model.graph.node)]
        loops = operators.count("Loop") + operators.count("Scan")
        constants = sum(map(external.bytes_of, stored_tensors(model)))
        return cls(len(operators), loops, operators.count("If"), constants)


@dataclass(frozen=True)
class Check:
    status: Literal["passed", "differs", "not checked"]
    reason: str = ""  # why it differs or was not checked
    probes: int = 0  # sets of inputs that were compared
    notes: list[str] = field(default_factory=list)  # what the comparison had to leave open


@dataclass(frozen=True)
class LeftOut:
    rewrite: str
    reason: str


@dataclass(frozen=True)
class Timing:
    inputs: str
    threads: int
    before_ms: float | None
    after_ms: float
    runtime_optimizations: bool
    speedup: float | None = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "speedup", self.before_ms and self.before_ms / self.after_ms)


@dataclass(frozen=True)
class Memory:
    before: "Footprint | None" = None
    after: "Footprint | None" = None
    reason: str = ""  # why there is no prediction


@dataclass(frozen=True)
class Gate:
    name: str  # of its option
    passed: bool
    detail: str
    limit: float | None = None
    value: float | None = None


@dataclass(frozen=True)
class Device:
    name: str  # cpu or cuda
    reason: str = ""  # why the default is not CUDA


@dataclass
class Result:
    command: str
    model: ModelProto = field(repr=False)
    after: Summary | None
    before: Summary | None = None
    library: bytes | None = field(default=None, repr=False)
    status: Status = Status.OK
    error: str = ""  # why the status is not OK
    source: Path | None = None
    output: Path | None = None
    library_path: Path | None = None
    read: list[Path] = field(default_factory=list)
    written: list[Path] = field(default_factory=list)
    converted_sha256: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    seconds: float | None = None
    device: Device | None = None
    check: Check | None = None
    timing: Timing | None = None
    memory: Memory | None = None
    gates: list[Gate] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    rewrites: list[Entry] = field(default_factory=list)
    loops: "list[LoopFacts]" = field(default_factory=list)
    remaining_loops: "list[LoopFacts]" = field(default_factory=list)
    placement: list[Placement] = field(default_factory=list)
    remaining_placement: list[Placement] = field(default_factory=list)
    histories: "list[LoopHistory]" = field(default_factory=list, repr=False)  # only with `html`

    @classmethod
    def failure(cls, command: str, source: Path, status: Status, error: str) -> "Result":
        """The record of a command that made no model."""
        return cls(command, ModelProto(), None, status=status, error=error, source=source)
