"""Chooses each nest's vector axis, and with it the layout of scratch buffers."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxloop.graph import scalar
from onnxloop.graph.scalar import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, Expr
from onnxloop.graph.symbolic import Shape, Symbol, at_most, ceildiv, estimate, stride_of, symbols
from onnxloop.kernels.cost import cost_of, counters_of, repeats, weight_bytes, work
from onnxloop.kernels.ir import (
    Block,
    Buffer,
    Nest,
    Plan,
    Statement,
    address_of,
    buffer_of,
    extent,
    position_of,
    redirect,
    walk,
    with_trips,
)
from onnxloop.kernels.transforms.packing import is_packable
from onnxloop.ops.table import replaced

_ANY = {"add", "sub", "mul", "neg", "abs", "min", "max", "lt", "le", "eq", "select", "reduce", "load"}
_BITS = {"and", "or", "xor", "not"}
_MATHS = {"sqrt", "floor", "ceil", "round", "round_half", "exp", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos"}
VECTOR_OPS: dict[np.dtype, set[str]] = {
    FLOAT32: _ANY | _MATHS | {"div", "pow"},
    FLOAT64: _ANY | {"div"},
    INT32: _ANY | _BITS,
    INT64: _ANY | _BITS,
    BOOL: _BITS | {"select", "load"},
}
_ACROSS_LANES = 10  # the cost of reducing one vector to a scalar
_BY_LANES = 1.5  # the cost of moving an element into or out of a vector, with its own
_UNKNOWN_LENGTH = 1.3  # a length that is only known at run time may be short

Layouts = dict[Buffer, int | None]  # the innermost axis of each buffer that may be laid out freely, once chosen


@dataclass(frozen=True)
class Choice(Plan):
    axis: Symbol | None = None
    across: frozenset[Symbol] = frozenset()  # without an axis: the reductions' counters along which vectors run


def operand_type(expr: Expr) -> np.dtype:
    return expr.args[0].dtype if expr.op in scalar.PREDICATES else expr.dtype


def has_vector_form(expr: Expr) -> bool:
    """If not, it is computed lane by lane."""
    if expr.op == "cast":
        return not (expr.args[0].dtype.kind == "f" and expr.dtype.kind != "f")
    return expr.op in VECTOR_OPS[operand_type(expr)]


def is_contiguous(access: Expr, axis: Symbol) -> bool:
    """Also true where a size of 1 may turn the axis into a broadcast at run time."""
    step = stride_of(address_of(access), axis)
    return step is not None and (step == 1 or (not isinstance(step, int) and at_most(step, 1) and at_most(-1, step)))


def choose_vectors(body: Block, lanes: int) -> Block:
    """Give each nest a `Choice` as its plan. The costliest nests choose first, and the others live with the layouts."""
    weighted = [(nest, times) for nest, times in with_trips(body) if isinstance(nest, Nest)]
    weighted.sort(key=lambda pair: -pair[1] * estimate(work([pair[0]])))
    if not weighted:
        return body
    chooser = _Chooser(lanes, body)
    attempts = [chooser.greedy(weighted, first) for first in reversed(chooser.options(weighted[0][0], {}))]
    _, choices, layouts = min(attempts, key=lambda attempt: attempt[0])

    def planned(statement: Statement) -> Statement:
        if isinstance(statement, Nest):
            return replace(statement, plan=choices[statement])
        return statement.with_bodies(lambda block: map(planned, block))

    moves = {buffer: _laid_out(buffer, dim, body, lanes) for buffer, dim in layouts.items() if dim is not None}
    return redirect(map(planned, body), moves)


def _laid_out(buffer: Buffer, dim: int, body: Block, lanes: int) -> partial[Expr]:
    writers = [nest for nest in walk(body) if isinstance(nest, Nest) and buffer in nest.writes]
    padded = all(
        nest.serial is None and any(position_of(target)[dim] == axis.dim for axis in nest.axes)
        for nest in writers
        for target in nest.targets
        if buffer_of(target) is buffer
    )
    length = ceildiv(buffer.shape[dim], lanes) * lanes if padded else buffer.shape[dim]
    return partial(_moved, replace(buffer, shape=(*replaced(buffer.shape, dim), length), padded=padded), dim)


def _moved(buffer: Buffer, dim: int, at: Shape) -> Expr:
    return buffer((*replaced(at, dim), at[dim]))


class _Chooser:
    def __init__(self, lanes: int, body: Block):
        self.lanes = lanes
        self.free: Layouts = {buffer: None for statement in body for buffer in statement.buffers if buffer.is_scratch}

    def greedy(self, nests: list[tuple[Nest, int]], first: Choice) -> tuple[float, dict[Nest, Choice], Layouts]:
        layouts, choices, total = dict(self.free), dict[Nest, Choice](), 0.0
        for nest, times in nests:
            options = reversed(self.options(nest, layouts)) if choices else [first]
            choice = choices[nest] = min(options, key=lambda option: self._cost(nest, option, layouts))
            for access in (*nest.loads, *nest.targets):
                for axis in [choice.axis] if choice.axis else sorted(choice.across, key=lambda k: k.key):
                    if layouts.get(buffer_of(access), 0) is None:
                        layouts[buffer_of(access)] = _only_dim(access, axis)
            total += times * self._cost(nest, choice, layouts)
        return total, choices, layouts

    def options(self, nest: Nest, layouts: Layouts) -> list[Choice]:
        exprs = [*scalar.walk(*nest.targets, *nest.values)]
        stored = [buffer_of(expr).dtype for expr in exprs if expr.op == "load"]

        def possible(axis: Symbol) -> bool:
            types = (expr.dtype for expr in exprs if axis in expr.symbols)
            return all(dtype in VECTOR_OPS for dtype in types) and all(t in VECTOR_OPS or t == FLOAT16 for t in stored)

        options = [Choice()]
        inner = [r.data[1] for r in nest.reductions if not any(r.data[1] in other.symbols for other in nest.reductions)]
        plain = self._cost(nest, Choice(), layouts)
        across = [k for k in inner if possible(k) and self._cost(nest, Choice(None, frozenset([k])), layouts) < plain]
        options += [Choice(None, frozenset(across))] if across else []
        return options + [Choice(axis) for axis in nest.axes if axis not in (nest.serial or ()) and possible(axis)]

    def _share(self, axis: Symbol) -> float:
        """Vectors for each element."""
        size = max(estimate(extent(axis)), 1)
        return math.ceil(size / self.lanes) / size * (1 if isinstance(extent(axis), int) else _UNKNOWN_LENGTH)

    def _cost(self, nest: Nest, choice: Choice, layouts: Layouts) -> float:
        counters, total = counters_of(nest), 0.0
        for expr in scalar.walk(*nest.targets, *nest.values):
            cost = float(cost_of(expr) + (expr.op == "load")) * estimate(repeats(expr, counters))
            own = {expr.data[1]} if expr.op == "reduce" else set()
            axis = choice.axis or min(choice.across & (expr.symbols | own), key=lambda k: k.key, default=None)
            if axis and (axis not in expr.symbols or self._is_vector(expr, axis, layouts)):
                cost *= self._share(axis)
            elif axis:
                cost = max(cost, 1) * _BY_LANES
            total += cost + _ACROSS_LANES * (axis in own)
        streams = choice.across and weight_bytes(nest) and len(nest.axes) > 1  # no tile of rows and columns then
        return total * nest.trips * (2 if streams else 1)

    def _is_vector(self, expr: Expr, axis: Symbol, layouts: Layouts) -> bool:
        if expr.op != "load":
            return expr.op == "index" or has_vector_form(expr)
        if buffer_of(expr) not in layouts:
            return is_packable(expr) or is_contiguous(expr, axis)
        dim = _only_dim(expr, axis)
        return dim is not None and layouts[buffer_of(expr)] in (None, dim)


def _only_dim(access: Expr, axis: Symbol) -> int | None:
    """The one axis of the buffer that moves with `axis`, element by element."""
    dims = [dim for dim, i in enumerate(position_of(access)) if axis in symbols(i)]
    return dims[0] if len(dims) == 1 and stride_of(position_of(access)[dims[0]], axis) == 1 else None
