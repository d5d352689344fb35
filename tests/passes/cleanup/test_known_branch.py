import numpy as np
import pytest

from support import STEPS, all_but, normal, operators, optimized, parse


@pytest.mark.parametrize(("axis", "bound", "left"), [(1, 2, {"Sin"}), (1, 3, {"Cos"}), (0, -1, {"Sin"}), (0, 2, None)])
def test_an_if_is_decided_only_where_the_shapes_tell(axis, bound, left):
    text = """g (float[N,3] x) => (float[N,3] y) {
        shape = Shape(x) size = Gather(shape, axis) c = Greater(size, bound)
        y = If(c) <then_branch = t () => (float[N,3] a) { a = Sin(x) },
                   else_branch = e () => (float[N,3] b) { b = Cos(x) }>
    }"""
    model = parse(text, axis=np.array(axis), bound=np.array(bound))
    result, _ = optimized(model, [{"x": normal(n, 3)} for n in STEPS], skip=all_but())
    assert set(operators(result)) == left if left else operators(result)["If"] == 1
