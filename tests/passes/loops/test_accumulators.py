import numpy as np
import pytest

from support import STEPS, all_but, loop, normal, optimized, per_step, reasons

SKIP = all_but("accumulators", "hoist")
FEEDS = [{"n": np.array(n), "h": normal(2, 3), "y0": normal(2, 9, 3)} for n in STEPS]
SIGNATURE = "(int64 n, float[2,3] h, float[2,9,3] y0) => (float[2,?,3] ys)"
STATES = ["float[2,3] s = h -> s2 -> unused", "float[2,?,3] y = y0 -> y2 -> ys"]


def accumulating(body, limit="n"):
    constants = {"one": [1], "k1": 1, "k2": 2, "k8": 8, "full": [2, 1, 3]}
    return loop(
        SIGNATURE,
        STATES,
        f"s2 = Sin(s) row = Unsqueeze(s2, one) {body}",
        before="few = Min(n, k8)",
        limit=limit,
        **constants,
    )


def scatter(position, attributes=""):
    return f"at = {position} where = Expand(at, full) y2 = ScatterElements<axis = 1 {attributes}>(y, where, row)"


@pytest.mark.parametrize("operands", ["y, row", "row, y"])
def test_concatenated_rows_are_stacked(operands):
    result, _ = optimized(accumulating(f"y2 = Concat<axis = 1>({operands})"), FEEDS, skip=SKIP)
    assert "Concat" not in per_step(result)


@pytest.mark.parametrize(
    ("position", "limit"), [("Identity(i)", "n"), ("Identity(i)", "few"), ("Add(i, k2)", "n"), ("Sub(k8, i)", "few")]
)
@pytest.mark.parametrize("stop", ["", "on = Less(i, k2)"])
def test_scattered_rows_are_stacked(position, limit, stop):
    result, _ = optimized(accumulating(scatter(position) + stop, limit), FEEDS, skip=SKIP)
    assert "ScatterElements" not in per_step(result)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (scatter("Div(i, k2)"), "one whole new row"),
        (scatter("Identity(i)", ', reduction = "add"'), "not a plain write"),
        ("m = ReduceMean<axes = [1]>(y) r = Add(row, m) y2 = Concat<axis = 1>(y, r)", "reads what it has accumulated"),
    ],
)
def test_other_accumulators_stay(body, reason):
    _, journal = optimized(accumulating(body), FEEDS, skip=SKIP)
    assert "accumulators" not in journal.rewrites_done()
    assert reason in reasons(journal, "accumulators")
