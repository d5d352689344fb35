"""A graph as text, for people. Equal graphs give equal text, and a graph that the verifier rejects still prints.

graph scan(%x: float32[T,4], %h0: float32[4], %n: int64) {
  %h_final: float32[4], %ys: float32[T,4] = loop Loop_0 for %step < %n {
    carry %h: float32[4] = %h0
    slice %row: float32[4] = %x[%step]
    %sum: float32[4] = Add(%h, %row)
    next %h = %sum -> %h_final
    stack %sum -> %ys
  }
  return %h_final, %ys
}
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf.message import Message

from onnxloop.graph.ir import SEQUENCE, TENSOR, Constant, Graph, Node, Value, Weight, is_plain
from onnxloop.graph.loop import UNLIMITED, Loop
from onnxloop.graph.names import Names
from onnxloop.graph.symbolic import Atom, Call, Dim, Symbol, terms_of

_BARE = re.compile(r"[A-Za-z0-9_./]+")
_INLINE_ELEMENTS = 8


def graph_text(graph: Graph) -> str:
    """Values are `%name` and weights `@name`. A type shows what is proven, and a comment the elements that are."""
    return "\n".join(_Printer().graph(graph, f"graph {_quoted(graph.name)}")) + "\n"


def _quoted(name: str) -> str:
    """A model's names may hold line breaks and terminal escapes."""
    return name if _BARE.fullmatch(name) else json.dumps(name)


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _is_constant(value: Value, number: int) -> bool:
    return isinstance(value, Constant) and value.item == number


class _Printer:
    def __init__(self) -> None:
        self._values: dict[Value, str] = {}
        self._symbols: dict[Atom, str] = {}
        self._value_names, self._symbol_names = Names(), Names()

    def graph(self, graph: Graph, title: str) -> Iterator[str]:
        yield f"{title}({self._definitions(graph.inputs)}) {{"
        yield from _indented(self._nodes(graph))
        yield f"  return {self._operands(graph.outputs)}"
        yield "}"

    def _nodes(self, graph: Graph) -> Iterator[str]:
        for node in graph.live_nodes():
            yield from self._loop(node) if isinstance(node, Loop) else self._node(node)

    def _node(self, node: Node) -> Iterator[str]:
        bodies = {name: found for name, attr in node.attrs.items() if (found := _graphs_in(attr))}
        results = self._definitions(node.outputs)
        arguments = [self._operand(value) for value in node.inputs]
        arguments += [f"{_quoted(key)}={self._attribute(a)}" for key, a in node.attrs.items() if key not in bodies]
        op = _quoted(f"{node.domain}.{node.op}" if node.domain else node.op)
        yield f"{results} = {op}({', '.join(arguments)}){self._known_elements(node)}"
        for name, graphs in bodies.items():
            for body in graphs:
                yield from _indented(self.graph(body, f"{_quoted(name)} {_quoted(body.name)}"))

    def _loop(self, loop: Loop) -> Iterator[str]:
        results = self._definitions(loop.outputs if loop.count.users else loop.outputs[1:])
        step = self._name(loop.index)
        limit = "" if _is_constant(loop.limit, UNLIMITED) else f" < {self._operand(loop.limit)}"
        condition = "" if _is_constant(loop.condition, 1) else f" if {self._operand(loop.condition)}"
        yield f"{results} = loop {_quoted(loop.name)} for {step}{limit}{condition} {{"
        for carry in loop.carries:
            yield f"  carry {self._definitions([carry.current])} = {self._operand(carry.initial)}"
        for source, element in loop.slices:
            yield f"  slice {self._definitions([element])} = {self._operand(source)}[{step}]"
        yield from _indented(self._nodes(loop.body))
        for carry in loop.carries:
            yield f"  next {self._name(carry.current)} = {self._operand(carry.next)} -> {self._name(carry.final)}"
        for element, stacked in loop.stacks:
            yield f"  stack {self._operand(element)} -> {self._name(stacked)}"
        if not _is_constant(loop.proceed, 1):
            yield f"  continue if {self._operand(loop.proceed)}"
        yield "}"

    def _name(self, value: Value) -> str:
        if value not in self._values:
            self._values[value] = _quoted(self._value_names.claim(value.name or "value"))
        return ("@" if isinstance(value, Weight) else "%") + self._values[value]

    def _definitions(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self._name(value)}: {self._type(value)}" if value else "_" for value in values)

    def _operands(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self._operand, values))

    def _operand(self, value: Value) -> str:
        if isinstance(value, Constant) and value.size <= _INLINE_ELEMENTS and is_plain(value.dtype):
            return f"{self._type(value)}({', '.join(map(str, value.array.flat))})"
        if isinstance(value, Weight):
            return self._definitions([value])
        return self._name(value) if value else "_"

    def _type(self, value: Value) -> str:
        dtype = "?" if value.dtype is None else "string" if value.dtype.kind == "O" else value.dtype.name
        if value.type != TENSOR:
            return f"sequence<{dtype}>" if value.type == SEQUENCE else value.type.removesuffix("_type")
        if value.shape is None:
            return dtype if value.dtype is None else f"{dtype}[...]"
        return f"{dtype}[{','.join(map(self._dim, value.shape))}]" if value.shape else dtype

    def _known_elements(self, node: Node) -> str:
        dims = node.output.dims if len(node.outputs) == 1 else None
        text = ", ".join(map(self._dim, dims or ()))
        return f"  # {text}" if text and text != self._name(node.output) else ""

    def _dim(self, dim: Dim) -> str:
        terms = []
        for atoms, coefficient in terms_of(dim).items():
            factors = [] if abs(coefficient) == 1 and atoms else [str(abs(coefficient))]
            terms.append(("-" if coefficient < 0 else "+") + "*".join([*factors, *map(self._atom, atoms)]))
        return "".join(terms).removeprefix("+")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Call):
            return f"{atom.function}({','.join(map(self._dim, atom.arguments))})"
        if isinstance(atom, Symbol) and atom.origin and atom.origin[1] is None:
            return self._name(atom.origin[0])
        if atom not in self._symbols:
            name = self._symbol_names.claim((isinstance(atom, Symbol) and atom.name) or "d")
            self._symbols[atom] = name if name.isidentifier() and name.isascii() else json.dumps(name)
        return self._symbols[atom]

    def _attribute(self, attribute: Any) -> str:
        if isinstance(attribute, list | tuple):
            return f"[{', '.join(map(self._attribute, attribute))}]"
        if isinstance(attribute, np.ndarray | Weight):
            return self._operand(attribute if isinstance(attribute, Weight) else Constant(attribute))
        if isinstance(attribute, Message):
            return f"<{type(attribute).__name__}>"
        return json.dumps(attribute) if isinstance(attribute, str) else str(attribute)


def _graphs_in(attribute: Any) -> list[Graph]:
    return [item for item in (attribute if isinstance(attribute, list) else [attribute]) if isinstance(item, Graph)]
