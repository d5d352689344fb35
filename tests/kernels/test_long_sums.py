"""Long products are added up in runs, so that they lose no more digits than ONNX Runtime's."""

import numpy as np
import pytest
from kernel_support import NO_REWRITES, compiled, every_node_in_a_kernel, sessions

from onnxloop.kernels.compiler import compile_model
from onnxloop.passes.journal import Journal, Settings
from support import normal, parse

COLUMNS = 70


@pytest.fixture(autouse=True)
def in_kernels():
    with every_node_in_a_kernel():
        yield


def product(depth, columns=COLUMNS):
    inputs = f"float[B,{depth}] x, float[{depth},{columns}] w"
    return parse(f"g ({inputs}) => (float[B,{columns}] y) {{ y = MatMul(x, w) }}")


def goes_in_runs(model):
    sources = compile_model(model, Settings(skip=NO_REWRITES), Journal()).sources
    return any("earlier" in text for name, text in sources.items() if name.startswith("kernels"))


@pytest.mark.parametrize(("depth", "in_runs"), [(256, False), (1536, True), ("K", True)])
def test_only_a_product_that_may_be_long_goes_in_runs(depth, in_runs):
    assert goes_in_runs(product(depth)) == in_runs


@pytest.mark.parametrize("columns", [1, COLUMNS])
@pytest.mark.parametrize(
    ("declared", "depths"), [(20_011, [20_011]), (1152, [1152]), ("K", [0, 1, 127, 128, 129, 512, 8193])]
)
def test_each_term_counts_once(tmp_path, declared, depths, columns):
    feeds = [{"x": normal(rows, depth), "w": normal(depth, columns)} for depth in depths for rows in (1, 13)]
    compiled(product(declared, columns), feeds, tmp_path, cuda=False, skip=NO_REWRITES)


def test_small_terms_after_a_large_one_are_not_lost(tmp_path):
    """Each is under half a unit in the last place of the first, so one running sum would drop them all."""
    depth, small = 4096, 2.0**-25
    x = np.full((12, depth), small, np.float32)
    x[:, 0] = 1
    _, runners = sessions(product(depth), tmp_path, cuda=False, skip=NO_REWRITES)
    for name in runners.keys() - {"function"}:
        (y,) = runners[name].run(None, {"x": x, "w": np.ones((depth, COLUMNS), np.float32)})
        np.testing.assert_allclose(y, 1 + depth * small, rtol=0, atol=256 * small, err_msg=name)
