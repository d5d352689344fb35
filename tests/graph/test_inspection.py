"""The printer and the verifier."""

import pytest

from onnxloop.graph.ir import Value
from onnxloop.graph.printer import graph_text
from onnxloop.graph.verifier import InvalidGraphError, verify
from onnxloop.passes.journal import Settings
from onnxloop.passes.prepare import prepare
from onnxloop.passes.rewriting import Context
from support import parse

SCAN = """g (float[T,4] x, float[4] h0) => (float[4] last, float[T,4] ys) {
    last, ys = Scan(h0, x) <num_scan_inputs = 1, body = b (float[4] h, float[4] row) => (float[4] s, float[4] y) {
        s = Add(h, row) y = Tanh(s) }> }"""
PRINTED = """\
graph g(%x: float32[T,4], %h0: float32[4]) {
  %shape: int64[2] = Shape(%x)  # T, 4
  %gather: int64 = Gather(%shape, int64(0))  # T
  %last: float32[4], %ys: float32[T,4] = loop Scan_0 for %step < %gather {
    carry %h: float32[4] = %h0
    slice %row: float32[4] = %x[%step]
    %s: float32[4] = Add(%h, %row)
    %y: float32[4] = Tanh(%s)
    next %h = %s -> %last
    stack %y -> %ys
  }
  return %last, %ys
}
"""


@pytest.fixture
def graph():
    return prepare(parse(SCAN), Context("loops", Settings())).graph


def test_the_loop_view_is_printed(graph):
    assert graph_text(graph) == PRINTED


def test_names_stay_text(graph):
    graph.inputs[0].name = graph.nodes[-1].name = "a\n\x1b[2J"
    text = graph_text(graph)
    assert text.count("\n") == PRINTED.count("\n") and "\x1b" not in text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph, loop: graph.nodes.reverse(), "before Gather 'gather' defines it"),
        (lambda graph, loop: graph.nodes.append(loop), "twice"),
        (lambda graph, loop: graph.nodes[0].remove(), "nothing defines"),
        (lambda graph, loop: graph.inputs[1].users.clear(), "not among its users"),
        (lambda graph, loop: graph.inputs[1].users.setdefault(graph.nodes[0]), "does not read it"),
        (lambda graph, loop: graph.outputs.append(loop.index), "out of scope"),
        (lambda graph, loop: loop.outputs.append(Value()), "do not pair up"),
        (lambda graph, loop: loop.update(limit=graph.inputs[1]), "not a scalar"),
    ],
)
def test_damage_is_named(graph, damage, message):
    verify(graph)
    damage(graph, graph.nodes[-1])
    with pytest.raises(InvalidGraphError, match=message):
        verify(graph)
