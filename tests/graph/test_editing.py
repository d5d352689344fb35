import sys

import numpy as np

from onnxloop.graph.clone import clone
from onnxloop.graph.load import load
from onnxloop.graph.order import ancestors, descendants
from onnxloop.passes.journal import Settings
from onnxloop.passes.prepare import finish, prepare
from onnxloop.passes.rewriting import Context
from support import STEPS, assert_close, loop, normal, optimized, parse, session

SIGNATURE = "(int64 n, float[3] x, float[3] z) => (float[3] y, float[?,3] ys)"
STATES = ["float[3] h = x -> h2 -> y", "float[3] h -> ys"]


def test_a_chain_deeper_than_the_stack_in_reverse_order():
    depth = 2 * sys.getrecursionlimit()
    operators = np.random.default_rng(0).choice(["Sin", "Neg", "Atan", "Cos"], depth)
    lines = " ".join(f"v{k + 1} = {operators[k]}(v{k})" for k in reversed(range(depth)))
    model = parse(f"g (float[3] v0) => (float[3] v{depth}) {{ {lines} }}")
    graph = load(model).graph
    assert len(ancestors(graph, graph.outputs)) == len(descendants(graph, graph.inputs)) == depth + 1
    optimized(model, [{"v0": normal(3)}])


def test_replacing_a_value_reaches_bodies_and_outputs():
    graph = load(loop(SIGNATURE, STATES, "h2 = Add(h, e)", before="e = Exp(z)")).graph
    exp, holder = graph.nodes
    assert exp.output in holder.reads()
    exp.replace_with(graph.inputs[2])
    assert holder.bodies[0].captures() == [graph.inputs[2]]
    holder.output.replace_with(graph.inputs[1])
    assert graph.outputs[0] is graph.inputs[1]
    holder.remove()
    assert not graph.inputs[2].users and not graph.live_nodes()


def test_a_clone_computes_the_same_and_shares_only_what_it_captures():
    original = loop(SIGNATURE, STATES, "h2 = Add(h, z) on = Less(i, two)", two=2)
    model = prepare(original, Context("loops", Settings()))
    old = model.graph.nodes[-1]
    new = model.graph.append(clone(old, {}))
    assert new.reads() == old.reads() and set(new.body.walk()).isdisjoint(old.body.walk())
    old.replace_with(*new.outputs)
    result = session(finish(model))
    for feed in ({"n": np.array(n), "x": normal(3), "z": normal(3, seed=1)} for n in STEPS):
        assert_close(result.run(None, feed), session(original).run(None, feed))
