"""What onnxloop writes runs on the oldest supported ONNX Runtime, with its library and without.

ONNXLOOP_OLDEST_PYTHON names an interpreter that has that release.
"""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from kernel_support import example_feed

import onnxloop
from onnxloop.graph.protos import name_nodes, nested_nodes
from support import all_but, loop, normal, operators, parse

ROOT, PYTHON = Path(__file__).parents[2], os.environ.get("ONNXLOOP_OLDEST_PYTHON")
EXAMPLES = sorted([*ROOT.glob("models/*/model.onnx"), *ROOT.glob("benchmarks/workloads/*/model.onnx")])
WEIGHTS = {"w": normal(4, 12)} | {f"at{value}": [value] for value in (0, 1, 4, 8, 12)}
FEED = {"x": normal(3, 1, 12), "h0": normal(1, 4)}
needs_oldest = pytest.mark.skipif(not PYTHON, reason="needs ONNXLOOP_OLDEST_PYTHON")


def assert_runs_on_oldest(folder, feed, **options):
    """`folder` holds model.onnx."""
    np.savez(folder / "feed.npz", **feed)
    onnxloop.optimize(folder / "model.onnx", folder / "optimized.onnx", check=False, **options)
    library = onnxloop.compile(folder / "model.onnx", folder / "compiled.onnx", check=False, **options).library_path
    models = ["model.onnx", "optimized.onnx", "compiled.onnx", f"compiled.onnx=./{library.name}"]
    script = Path(__file__).with_name("run_models.py")
    done = subprocess.run([PYTHON, script, "feed.npz", *models], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stdout, done.stdout + done.stderr


def gated_steps():
    """No node has a name. Old releases fuse each step's slices into one Split, and name it after their source."""
    body = """row = Gather(x, i) p = MatMul(s, w) both = Mul(p, row)
        a = Slice(both, at0, at4, at1) b = Slice(both, at4, at8, at1) c = Slice(both, at8, at12, at1)
        d = Sin(a) e = Cos(b) f = Mul(d, e) t = Add(f, c)"""
    signature, states = "(float[3,1,12] x, float[1,4] h0) => (float[1,4] h)", ["float[1,4] s = h0 -> t -> h"]
    return loop(signature, states, body, n=3, **WEIGHTS)


@needs_oldest
@pytest.mark.parametrize("model", EXAMPLES, ids=lambda path: path.parent.name)
def test_example(model, tmp_path):
    shutil.copy(model, tmp_path)
    assert_runs_on_oldest(tmp_path, example_feed(model.parent))


@needs_oldest
def test_copies_of_nodes_without_names(tmp_path):
    onnx.save(gated_steps(), tmp_path / "model.onnx")
    assert_runs_on_oldest(tmp_path, FEED, unroll=True, skip=all_but("unroll"))


@needs_oldest
def test_a_kernel_that_is_called_twice(tmp_path):
    scan = """Scan<num_scan_inputs = 1, body = b (float[1,4] s, float[1,12] row) => (float[1,4] t) {
        p = MatMul(s, w) both = Mul(p, row)
        a = Slice(both, at0, at4, at1) b = Slice(both, at4, at8, at1) c = Slice(both, at8, at12, at1)
        d = Sin(a) e = Cos(b) f = Mul(d, e) t = Add(f, c) }>"""
    body = f"h1 = {scan}(h0, x) h2 = Hardmax(h1) h = {scan}(h2, x)"
    onnx.save(
        parse(f"g (float[T,1,12] x, float[1,4] h0) => (float[1,4] h) {{ {body} }}", **WEIGHTS), tmp_path / "model.onnx"
    )
    assert_runs_on_oldest(tmp_path, FEED, skip=all_but())
    compiled = onnx.load(tmp_path / "compiled.onnx")
    assert operators(compiled)[compiled.functions[0].name] == 2


@pytest.mark.parametrize(
    ("verb", "options"), [("optimize", {"unroll": True}), ("compile", {"check": False}), ("grad", {"wrt": "x"})]
)
def test_each_node_of_a_result_has_a_name_of_its_own(verb, options):
    result = getattr(onnxloop, verb)(model := gated_steps(), **options).model
    assert model == gated_steps() and bool(result.functions) == (verb == "compile")
    for owner in (result.graph, *result.functions):
        names = [node.name for node in nested_nodes(owner.node)]
        assert all(names) and len(set(names)) == len(names)


def test_given_names_stay():
    model = parse("g (float x) => (float y) { a = Sin(x) b = Sin(a) y = Sin(b) }")
    model.graph.node[1].name, model.graph.node[2].name = "a", "a_0"
    name_nodes(model)
    assert [node.name for node in model.graph.node] == ["a_0_0", "a", "a_0"]
