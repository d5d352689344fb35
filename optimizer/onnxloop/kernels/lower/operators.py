"""Nodes to a program: one nest for each result, straight from the operators' formulas. Layout operators become
index arithmetic here; `fuse` joins the rest."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from onnxloop.graph import scalar
from onnxloop.graph.ir import Graph, Node, Value
from onnxloop.graph.loop import UNLIMITED, Loop
from onnxloop.graph.scalar import BOOL, TRUE, Expr, index, working_type
from onnxloop.graph.symbolic import Dim, Shape, Symbol, as_atom, estimate, maximum, minimum, product, symbols
from onnxloop.kernels.ir import (
    CAPACITY,
    NEEDS_CAPACITY,
    Block,
    Branch,
    Buffer,
    Check,
    Program,
    Role,
    While,
    buffer_of,
    buffers_in,
    extent,
    is_affine,
    span,
)
from onnxloop.kernels.lower import cells
from onnxloop.kernels.lower.builder import Builder
from onnxloop.kernels.lower.screening import screened
from onnxloop.kernels.lower.weights import screened_nodes
from onnxloop.ops.layout import Reshaping, reshaped_position
from onnxloop.ops.recurrent import is_cell
from onnxloop.ops.table import Reader, UnknownError, operator_of


class Lowered(NamedTuple):
    program: Program
    inputs: list[Value]  # one for each of the program's


def lower(nodes: Sequence[Node], results: Sequence[Value], device: str) -> Lowered:
    lowering = _Lowering()
    if device == "cpu":
        parts = {part for node in nodes for part in node.walk()}
        lowering.screens = {path[-1]: path[:-1] for path in map(screened_nodes, parts) if path and path[0] in parts}
    outputs = tuple(Buffer("output", value.dtype, value.shape, Role.OUTPUT) for value in results)
    with lowering.block() as body:
        for node in nodes:
            lowering.node(node)
        for buffer, value in zip(outputs, results, strict=True):
            lowering.fill(buffer, lowering.read(value))
    return lowering.finish(tuple(body), outputs)


class _Lowering(Builder):
    """Walks nodes, and the bodies of those that have any."""

    def node(self, node: Node) -> None:
        readers: Sequence[Reader]
        if path := self.screens.get(node):
            self._screen(path)
        if isinstance(node, Loop):
            readers = self._loop(node)
        elif node.bodies:
            readers = self._branch(node)
        else:
            self.hint = node.op.lower()
            readers = cells.formula(node, self) if is_cell(node) else self._operator(node)
        for value, read in zip(node.outputs, readers, strict=False):
            if value:
                self._define(value, read)

    def _screen(self, path: list[Node]) -> None:
        """The path's nests lose their reader, and give way to one formula."""
        for node in path:
            (self.readers[node.output],) = operator_of(node).formula(node, self)
        scores = path[-1].output
        self.readers[scores] = screened(self, scores.shape, self.read(scores))

    def _define(self, value: Value, read: Reader) -> None:
        self.readers[value] = read
        symbol = None if value.item is None else as_atom(value.item)
        if isinstance(symbol, Symbol) and symbol.span and symbol.origin[0] is value:
            self.data[symbol] = scalar.as_dim(scalar.substitute(read((0,) * value.rank), self.data))

    def _operator(self, node: Node) -> list[Reader]:
        readers = zip(node.outputs, operator_of(node).formula(node, self), strict=False)
        return [self._result(node, value, read) if value else read for value, read in readers]

    def _result(self, node: Node, value: Value, read: Reader) -> Reader:
        operator = operator_of(node)
        axes, at = span(value.shape)
        if operator.moves_data_only and is_affine(read(at).dims, axes):
            return read
        if isinstance(operator, Reshaping) and _only_repeats_rows(read(at), axes):  # as for grouped heads
            return read
        if isinstance(operator, Reshaping):  # joining axes is plain arithmetic when seen from the source
            source, buffer = node.inputs[0], Buffer(self.hint, working_type(value.dtype), value.shape)
            axes, at = span(source.shape)
            if is_affine(reshaped_position(at, source.shape, value.shape), axes):
                self.copy(
                    source.shape, lambda at: buffer(reshaped_position(at, source.shape, value.shape)), self.read(source)
                )
                return buffer
        return self.stage(value.dtype, value.shape, read)

    def _body(self, graph: Graph) -> None:
        for node in graph.live_nodes():
            self.node(node)
        self.hint = "next"

    def _branch(self, node: Node) -> list[Reader]:
        results = [Buffer("chosen", value.dtype, value.shape) for value in node.outputs]
        blocks = []
        for graph in node.attrs["then_branch"], node.attrs["else_branch"]:
            with self.block() as block:
                self._body(graph)
                for buffer, value in zip(results, graph.outputs, strict=True):
                    self.fill(buffer, self.read(value))
            blocks.append(tuple(block))
        self.emit(Branch(self.read(node.inputs[0])((0,) * node.inputs[0].rank), *blocks))
        return [*results]

    def _loop(self, loop: Loop) -> list[Reader]:
        step, limit = loop.step_symbol.dim, loop.limit.item
        assert limit is not None
        carries = [(carry.current, carry.initial, carry.next) for carry in loop.carries]
        states = [self.state(current.dtype, current.shape, self.read(initial)) for current, initial, _ in carries]
        updates: list[tuple[Buffer, Reader]] = []
        for state, (current, _, following) in zip(states, carries, strict=True):
            self._define(current, state)
            updates.append((state, self.read(following)))
        rows, condition, count = loop.trips, TRUE, None
        if not loop.counted:
            flag = self.state(BOOL, (), self.read(loop.condition))
            updates.append((flag, self.read(loop.proceed)))
            rows, condition, count = CAPACITY.dim, flag(()), loop.count_symbol
            if limit != UNLIMITED and symbols(limit).isdisjoint(self.data):
                rows = minimum(maximum(limit, 0), rows)
        stacks = [Buffer("rows", element.dtype, (rows, *element.shape)) for element, _ in loop.stacks]
        with self.block() as body:
            if count and stacks:
                self.require((), lambda _: index(step) < index(CAPACITY.dim), NEEDS_CAPACITY)
            for source, element in loop.slices:
                self._define(element, partial(_row, self.read(source), step))
            self._body(loop.body)
            for stack, (element, _) in zip(stacks, loop.stacks, strict=True):
                self.copy(element.shape, partial(_row, stack, step), self.read(element))
            self.commit(updates)
        self.emit(While(loop.step_symbol, index(limit if count else loop.trips), tuple(body), condition, count))
        return [lambda _: index(loop.trips), *states, *stacks]

    def finish(self, body: Block, outputs: tuple[Buffer, ...]) -> Lowered:
        """Find an input to read each size from."""
        used = buffers_in(body)
        inputs = [value for value, buffer in self.external.items() if buffer in used]
        # No statement writes an empty output, yet its sizes are needed. This comparison cannot be folded away.
        needs = (Check((), index(size) < index(CAPACITY.dim), "") for buffer in outputs for size in buffer.shape)
        whole = Branch(TRUE, (*body, *needs), ())
        sizes: dict[Symbol, tuple[int, int | None]] = {}
        for symbol in sorted(whole.symbols - {CAPACITY}, key=lambda symbol: symbol.key):
            holders = [(value, value.shape.index(symbol.dim)) for value in inputs if symbol.dim in value.shape]
            value, axis = holders[0] if holders else symbol.origin
            if value in self.readers or not value.exists or value.dtype is None:
                raise UnknownError("a size is only known inside the kernel")
            inputs += [] if value in inputs else [value]
            sizes[symbol] = inputs.index(value), axis
        return Lowered(Program(tuple(map(self.input, inputs)), outputs, sizes, body, tuple(self.setup)), inputs)


def _only_repeats_rows(element: Expr, axes: Sequence[Symbol]) -> bool:
    """Whether it is a view of a smaller buffer, and irregular only along axes that vectors rarely follow."""
    if element.op != "load" or len(axes) < 3 or not is_affine(element.dims, axes[-2:]):
        return False
    return 2 * estimate(product(buffer_of(element).shape)) <= estimate(product(map(extent, axes)))


def _row(read: Reader, step: Dim, at: Shape) -> Expr:
    return read((step, *at))
