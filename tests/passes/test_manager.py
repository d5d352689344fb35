import pytest

from onnxloop.passes.journal import Journal, Settings
from onnxloop.passes.manager import FixedPoint, NoFixedPointWarning, Pass, Stage, run_pipeline
from onnxloop.passes.prepare import prepare
from onnxloop.passes.rewriting import Context, each_node
from support import parse, reasons


def turning(old, new):
    """A pass that edits operators in place, and tells nobody."""

    def rule(node, build, context):
        if node.op == old:
            node.op = new

    return Pass(f"{old}-{new}", Stage.CLEAN, each_node(rule), "")


def run(*pipeline, skip=()):
    graph = prepare(parse("g (float[2] x) => (float[2] y) { y = Sin(x) }"), Context("", Settings())).graph
    run_pipeline(pipeline, graph, Settings(skip=frozenset(skip)), journal := Journal())
    return graph.nodes[0].op, journal


def test_a_fixed_point_sees_changes_on_the_graph():
    passes = [turning("Cos", "Tanh"), turning("Sin", "Cos")]
    assert run(FixedPoint(Stage.CLEAN, passes))[0] == "Tanh"
    assert run(*passes)[0] == "Cos"
    assert run(FixedPoint(Stage.CLEAN, passes), skip=["Cos-Tanh"])[0] == "Cos"


def test_a_record_without_a_change_starts_no_further_round():
    boasting = Pass("boast", Stage.CLEAN, each_node(lambda node, build, context: context.done(node, "nothing")), "")
    assert not reasons(run(FixedPoint(Stage.CLEAN, [boasting]))[1], "boast")


def test_a_fixed_point_that_is_not_reached_is_reported():
    with pytest.warns(NoFixedPointWarning, match="Sin-Cos, Cos-Sin still changed the graph"):
        _, journal = run(FixedPoint(Stage.CLEAN, [turning("Sin", "Cos"), turning("Cos", "Sin")]))
    assert "after 24 rounds" in reasons(journal, "Sin-Cos")
