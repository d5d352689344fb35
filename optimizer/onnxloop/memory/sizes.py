"""Numbers for symbolic sizes, including those that only become known as a graph runs."""

from collections.abc import Mapping

from onnxloop.graph import scalar
from onnxloop.graph.ir import Value
from onnxloop.graph.symbolic import Dim, Symbol, as_atom, estimate, substitute, symbols
from onnxloop.memory.liveness import bytes_of


class Sizes:
    def __init__(self, given: Mapping[Symbol, int] | None = None):
        self.given = dict(given or {})
        self.learned: dict[Symbol, Dim] = {}  # in terms of the other symbols

    def resolved(self, dim: Dim) -> Dim:
        return substitute(dim, self.learned)

    def knows(self, dim: Dim) -> bool:
        return symbols(self.resolved(dim)) <= self.given.keys()

    def number(self, dim: Dim) -> int:
        """A plausible one, where `dim` is not known."""
        return max(estimate(substitute(self.resolved(dim), self.given)), 0)

    def bytes(self, value: Value) -> int:
        return self.number(bytes_of(value) or 0)

    def learn(self, value: Value, axis: int | None, size: Dim) -> None:
        """Has an effect only where inference gave that axis, or the only element, a symbol of its own."""
        dim = value.item if axis is None else value.shape[axis]
        symbol = None if dim is None else as_atom(dim)
        if isinstance(symbol, Symbol) and symbol.origin and symbol.origin[0] is value:
            self.learned[symbol] = self.resolved(size)

    def learn_shape(self, value: Value, source: Value) -> None:
        if value.shape is not None and source.shape is not None and value.rank == source.rank:
            for axis, size in enumerate(source.shape):
                self.learn(value, axis, size)

    def verdict(self, condition: Value) -> bool | None:
        test = condition.content.item() if condition.content is not None and condition.content.size == 1 else None
        if test is None:
            return None
        test = scalar.substitute(scalar.substitute(test, self.learned), self.given)
        return bool(test.data) if test.op == "index" and isinstance(test.data, int) else None
