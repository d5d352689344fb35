import numpy as np
import pytest

from onnxloop.passes.journal import Settings
from onnxloop.passes.prepare import prepare
from onnxloop.passes.rewriting import Context
from support import STEPS, normal, optimized, parse


def guarded(least=0, state="h0", rows="empty"):
    text = f"""g (float[T,3] x, float[3] h0) => (float[3] h, float[?,?] ys) {{
        sizes = Shape(x) steps = Gather(sizes, zero) runs = Greater(steps, least)
        h, ys = If(runs) <
            then_branch = some () => (float[3] a, float[?,3] b) {{
                a, b = Scan(h0, x) <num_scan_inputs = 1,
                    body = step (float[3] s, float[3] row) => (float[3] t, float[3] y) {{
                    sum = Add(s, row) t = Tanh(sum) y = Neg(t) }}> }},
            else_branch = none () => (float[3] c, float[?,?] d) {{ c = Identity({state}) d = Identity({rows}) }}> }}"""
    return parse(text, zero=0, least=least, other=normal(3), empty=normal(0, 3), full=normal(1, 3))


@pytest.mark.parametrize(
    ("changes", "stays"), [({}, False), ({"least": 1}, True), ({"state": "other"}, True), ({"rows": "full"}, True)]
)
def test_only_an_if_that_restates_zero_steps_goes(changes, stays):
    model = guarded(**changes)
    graph = prepare(model, Context("loops", Settings())).graph
    assert any(node.op == "If" for node in graph.live_nodes()) == stays
    optimized(model, [{"x": normal(steps, 3), "h0": np.ones(3, np.float32)} for steps in STEPS])
