import numpy as np
import pytest

from support import STEPS, all_but, loop, normal, optimized, per_step, reasons

FEEDS = [{"n": np.array(n), "x": normal(2, 3)} for n in STEPS]
STATES = ["float[?,3] h = x -> h2 -> unused", "seq(float[?,3]) s = s0 -> s2 -> rows"]


def appending(body, result="seq(float[?,3]) y", reader="Identity(rows)"):
    options = {"before": "s0 = SequenceConstruct(x)", "after": f"y = {reader}", "k0": 0, "minus": -1}
    model = loop(f"(int64 n, float[2,3] x) => ({result})", STATES, body, **options)
    rewritten, journal = optimized(model, FEEDS, skip=all_but("sequences"))
    return per_step(rewritten), reasons(journal, "sequences")


@pytest.mark.parametrize(
    "insert",
    [
        "s2 = SequenceInsert(s, h2)",
        "s2 = SequenceInsert(s, h2, k0)",
        "s1 = SequenceInsert(s, h) s2 = SequenceInsert(s1, h2)",
        "s1 = SequenceInsert(s, h, k0) s2 = SequenceInsert(s1, h2, k0)",
    ],
)
@pytest.mark.parametrize(
    "output",
    [
        ("seq(float[?,3]) y", "Identity(rows)"),
        ("float[2,?] y", "ConcatFromSequence<axis = -1>(rows)"),
        ("float[2,3,?] y", "ConcatFromSequence<axis = -1, new_axis = 1>(rows)"),
        ("float[2,3] y", "SequenceAt(rows, minus)"),
        ("int64 y", "SequenceLength(rows)"),
    ],
)
def test_appended_elements_are_stacked(insert, output):
    assert "SequenceInsert" not in appending(f"h2 = Sin(h) {insert}", *output)[0]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("h2 = Concat<axis = 0>(h, x) s2 = SequenceInsert(s, h2)", "differ in shape"),
        ("a = SequenceAt(s, k0) h2 = Add(h, a) s2 = SequenceInsert(s, h2)", "reads the sequence"),
        ("h2 = Sin(h) s2 = SequenceInsert(s, h2, minus)", "at one end"),
    ],
)
def test_other_sequences_stay(body, reason):
    left, given = appending(body)
    assert "SequenceInsert" in left and reason in given
