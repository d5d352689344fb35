"""Finds first-order linear recurrences: steps of the form `next = factor * state + offset`."""

from typing import NamedTuple

from onnxloop.analysis.steps import only_reader
from onnxloop.graph import scalar
from onnxloop.graph.ir import Value
from onnxloop.graph.loop import Carry
from onnxloop.graph.scalar import FLOAT32, Expr, apply


class LinearForm(NamedTuple):
    """None stands for zero."""

    factor: Expr | None
    offset: Expr | None


def linear_form(expr: Expr, state: Expr) -> LinearForm | None:
    if expr is state:
        return LinearForm(expr.like(1), None)
    if state not in scalar.walk(expr):
        return LinearForm(None, expr)
    if expr.op not in ("add", "sub", "mul", "div", "neg"):
        return None
    forms = [linear_form(arg, state) for arg in expr.args]
    first, second = forms[0], forms[-1]
    if first is None or second is None:
        return None
    if expr.op in ("sub", "neg"):
        second = LinearForm(*(term and -term for term in second))
    if expr.op == "neg":
        return second
    if expr.op in ("add", "sub"):
        return LinearForm(*(a + b if a and b else a or b for a, b in zip(first, second, strict=True)))
    if second.factor and (first.factor or expr.op == "div"):
        return None
    form, scale = (second, expr.args[0]) if second.factor else (first, expr.args[1])

    def scaled(term: Expr) -> Expr:
        return scale if expr.op == "mul" and term is term.like(1) else apply(expr.op, term, scale)

    return LinearForm(*(term and scaled(term) for term in form))


def linear_step(carry: Carry) -> tuple[Value | None, Value | None] | None:
    """The factor and the offset of a carry, where each is a value of the graph or left out.

    They may still depend on the carry in other ways than through a product and a sum.
    """

    def formula(value: Value, depth: int) -> Expr:
        inside = depth and value.graph is carry.current.graph and (value is carry.next or only_reader(value))
        if node := value.made_by("Add", "Mul") if inside else None:
            return apply(node.op.lower(), *(formula(x, depth - 1) for x in node.inputs))
        return Expr("load", FLOAT32, data=(value, ()))  # the type has no bearing on the form

    form = linear_form(formula(carry.next, 2), state := formula(carry.current, 0))
    if not form or not form.factor:
        return None
    terms = None if form.factor is state.like(1) else form.factor, form.offset
    if any(term and term.op != "load" for term in terms):
        return None
    factor, offset = (term.data[0] if term else None for term in terms)
    return factor, offset
