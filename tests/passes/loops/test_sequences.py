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


@pytest.mark.parametrize(
    ("split", "flattened"),
    [
        ("<axis = -2, keepdims = 0>(x, one)", True),
        ("<axis = 1>(x, one)", True),
        ("<axis = 1>(x)", True),
        ("<axis = 1>(x, two)", False),
    ],
)
def test_a_loop_over_the_pieces_of_a_tensor(split, flattened):
    states = ["float t = zero -> t2 -> total"]
    body = "piece = SequenceAt(pieces, i) sum = ReduceSum<keepdims = 0>(piece) both = Add(t, sum) t2 = Sin(both)"
    before = f"pieces = SplitToSequence{split} n = SequenceLength(pieces)"
    model = loop("(float[2,T,3] x) => (float total)", states, body, before=before, one=1, two=2, zero=np.float32(0))
    rewritten, _ = optimized(model, [{"x": normal(2, steps, 3)} for steps in STEPS])
    assert ("SequenceAt" not in per_step(rewritten)) == flattened
