import numpy as np
import pytest

from support import STEPS, all_but, normal, operators, optimized, parse


def branching(first, second, result="float[?]", after="y = Identity(r)"):
    return parse(f"""g (bool c, int64 k, float[N] x, float[M] z) => ({result} y) {{
        r = If(c) <then_branch = t () => ({result} a) {{ {first} }}, else_branch = e () => ({result} b) {{ {second} }}>
        {after}
    }}""")


def ifs_left(model, conditions=(True, False)):
    feeds = [{"c": np.array(c), "k": np.array(99), "x": normal(n), "z": normal(5)} for c in conditions for n in STEPS]
    return operators(optimized(model, feeds, skip=all_but("speculate"))[0])["If"]


def test_cheap_branches_become_where():
    assert ifs_left(branching("a = Sin(x)", "b = Neg(x)")) == 0


def test_flags_are_selected_by_logic():
    assert ifs_left(branching("a = IsNaN(x)", "n = Neg(x) b = Less(x, n)", "bool[?]")) == 0


@pytest.mark.parametrize("first", ["g = Gather(x, k) a = Add(x, g)", "a = Add(x, z)", "a = Sin(z)"])
def test_a_branch_that_can_fail_or_has_another_shape_keeps_the_if(first):
    assert ifs_left(branching(first, "b = Neg(x)"), [False]) == 1


def test_the_sign_of_zero_survives():
    ifs_left(branching("s = Sub(x, x) a = Neg(s)", "b = Abs(x)", after="y = Reciprocal(r)"))
