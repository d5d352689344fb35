"""Rough costs, in simple instructions, for the decisions of fusion and scheduling."""

from collections.abc import Iterable

from onnxloop.graph import scalar
from onnxloop.graph.scalar import Expr
from onnxloop.graph.symbolic import Dim, Symbol, estimate, product, substitute
from onnxloop.kernels.ir import Nest, Role, Statement, TileLoop, While, buffer_of, extent

TRANSCENDENTAL = 12
_FREE = frozenset({"const", "index", "load"})
_SIMPLE = frozenset(
    {"abs", "add", "and", "cast", "ceil", "eq", "floor", "le", "lt", "max", "min", "mul", "neg", "not", "or"}
    | {"reduce", "round", "round_half", "select", "sub", "xor"}
)


def cost_of(expr: Expr) -> int:
    """Of this node alone."""
    if expr.op in _FREE or expr.op in _SIMPLE:
        return int(expr.op in _SIMPLE)
    return 3 if expr.op in ("div", "sqrt", "rem") else TRANSCENDENTAL


def arithmetic(*roots: Expr) -> int:
    """Each subexpression once, however often a reduction repeats it."""
    return sum(map(cost_of, scalar.walk(*roots)))


def counters_of(nest: Nest) -> set[Symbol]:
    return {reduction.data[1] for reduction in nest.reductions}


def repeats(expr: Expr, counters: set[Symbol]) -> Dim:
    """How often `expr` is evaluated at one position of a nest whose reductions run over `counters`."""
    own = {expr.data[1]} if expr.op == "reduce" else set()
    return product(map(extent, (expr.symbols & counters) | own))


def work(block: Iterable[Statement]) -> Dim:
    """All the instructions that `block` would take without vectors, in the symbols known outside it."""
    total: Dim = 0
    for statement in block:
        inside = sum(map(work, statement.bodies))
        if isinstance(statement, Nest):
            counters = counters_of(statement)
            each = sum(cost_of(expr) * repeats(expr, counters) for expr in scalar.walk(*statement.values))
            total += (each + 2) * product(map(extent, statement.axes))
        elif isinstance(statement, TileLoop):
            total += _with(inside, statement.rest, statement.length) * extent(statement.index)
        elif isinstance(statement, While):
            trips = statement.trips if statement.count or statement.loads else statement.stop.data
            total += _with(inside, statement.counter, statement.trips) * trips
        else:
            total += inside
    return total


def _with(dim: Dim, symbol: Symbol | None, number: int) -> Dim:
    return substitute(dim, {symbol: number} if symbol else {})


def weights_in(reduction: Expr) -> list[Expr]:
    """The constants that a reduction runs over."""
    loads = (expr for expr in scalar.walk(reduction) if expr.op == "load" and reduction.data[1] in expr.symbols)
    return [load for load in loads if buffer_of(load).role is Role.WEIGHT]


def weight_bytes(nest: Nest) -> int:
    """Of the weights that one pass through the nest reads."""
    own = {*nest.axes, *counters_of(nest)}
    loads = {load for reduction in nest.reductions for load in weights_in(reduction)}
    return sum(estimate(product(map(extent, load.symbols & own))) * load.dtype.itemsize for load in loads)
