"""Our passes in another's graphsurgeon script, and another's pass among ours."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from doc_examples import blocks_of, recurrent_model

import onnxloop
from onnxloop.passes import plugins
from outer_support import floats, outputs_of, parse


@pytest.mark.parametrize("steps", [0, 1, 9])
def test_a_graph_is_optimized_in_place_and_stays_editable(steps):
    graph = gs.import_onnx(recurrent_model())
    (x, h0), (y, h) = graph.inputs, graph.outputs
    graph.nodes.reverse()
    result = onnxloop.optimize_graph(graph, check=steps == 9)
    assert {"hoist", "batch-inputs"} <= {entry.rewrite for entry in result.rewrites if entry.done}
    assert all(now is then for now, then in zip([*graph.inputs, *graph.outputs], [x, h0, y, h], strict=True))
    assert any(node is y.inputs[0] for node in graph.nodes) and len(y.inputs) == 1
    graph.outputs = graph.layer(op="Neg", inputs=[y], outputs=[gs.Variable("minus", np.float32)])
    feed = {"x": floats(steps, 4), "h0": floats(4)}
    (got,) = outputs_of(gs.export_onnx(graph.cleanup().toposort()), feed)
    np.testing.assert_allclose(got.ravel(), -outputs_of(recurrent_model(), feed)[0].ravel(), atol=1e-5)


def test_a_graph_built_by_hand_is_checked():
    x, y = gs.Variable("x", np.float32, ["N"]), gs.Variable("y", np.float32, ["N"])
    graph = gs.Graph(inputs=[x], outputs=[y], opset=13)
    graph.layer(op="Relu", inputs=graph.layer(op="Identity", inputs=[x], outputs=["same"]), outputs=[y])
    assert onnxloop.optimize_graph(graph, require_check=True).check.status == "passed"
    assert [node.op for node in graph.nodes] == ["Relu"] and graph.nodes[0].inputs[0] is x


def test_a_rejected_result_leaves_the_graph_alone():
    graph = gs.import_onnx(recurrent_model())
    before = gs.export_onnx(graph)
    with pytest.raises(onnxloop.RejectedError):
        onnxloop.optimize_graph(graph, check=False, require_check=True)
    assert gs.export_onnx(graph) == before


@pytest.fixture
def install(tmp_path, monkeypatch, request):
    """Installs a package as pip would leave it, with the entry point that the docs show."""

    def install(source):
        site, module = tmp_path / "site", request.node.originalname
        (info := site / "my_passes-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-passes\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[onnxloop.passes]\ndouble-abs = {module}:PASS\n")
        (site / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(site)
        plugins.installed_passes.cache_clear()
        onnx.save(parse("g (float[N] x) => (float[N] y) { a = Abs(x) b = Abs(a) y = Exp(b) }"), "twice.onnx")

    yield install
    plugins.installed_passes.cache_clear()


def documented_pass():
    return next(block.code for block in blocks_of("docs/pipelines.md") if "PASS = " in block.code)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_an_installed_pass_runs_and_can_be_skipped(command, install):
    install(documented_pass())
    assert "double-abs" in command("passes")[1]
    record = json.loads(command("optimize twice.onnx -o out.onnx --json")[1])
    assert (record["rewrites"][0]["rewrite"], operators("out.onnx")) == ("double-abs", ["Abs", "Exp"])
    command("optimize twice.onnx -o out.onnx --no-check --skip double-abs")
    assert operators("out.onnx") == ["Abs", "Abs", "Exp"]


def test_a_wrong_installed_pass_is_left_out(command, install):
    install(documented_pass().replace("replace_with(node.inputs[0])", "replace_with(build.op('Neg', node.inputs[0]))"))
    status, out, _ = command("optimize twice.onnx -o out.onnx")
    assert status == 0 and "Left out double-abs" in out and operators("out.onnx") == ["Abs", "Abs", "Exp"]


def test_a_broken_package_is_named(command, install):
    install("import a_module_that_is_absent")
    status, _, err = command("optimize twice.onnx -o out.onnx")
    assert status == 1 and "cannot load the installed pass" in err and not Path("out.onnx").exists()


def documented_function():
    code = next(block.code for block in blocks_of("docs/pipelines.md") if "def double_abs" in block.code)
    return code + "\nPASS = double_abs"


def test_a_plain_function_is_listed_run_and_skipped(command, install):
    install(documented_function())
    assert "Remove an Abs of an Abs." in command("passes")[1]
    record = json.loads(command("optimize twice.onnx -o out.onnx --json")[1])
    assert (record["rewrites"][0]["rewrite"], operators("out.onnx")) == ("double-abs", ["Abs", "Exp"])
    command("optimize twice.onnx -o out.onnx --no-check --skip double-abs")
    assert operators("out.onnx") == ["Abs", "Abs", "Exp"]


@pytest.mark.parametrize("fault", ["graph.nodes[0].op = 'Sin'", "raise ValueError"])
def test_a_wrong_function_is_left_out(command, install, fault):
    install(f"def PASS(graph):\n    {fault}")
    status, out, _ = command("optimize twice.onnx -o out.onnx")
    assert status == 0 and "Left out double-abs" in out and operators("out.onnx") == ["Abs", "Abs", "Exp"]


SURGERY = """
import onnx, onnx_graphsurgeon as gs
from onnxloop.passes.pipeline import Pass, Stage

def run(graph, context):
    onnx.shape_inference.infer_shapes(gs.export_onnx(graph))
    graph.fold_constants(error_ok=False)
    pattern = gs.GraphPattern()
    inner = pattern.add("inner", "Abs", inputs=[pattern.variable()])
    pattern.set_output_tensors([pattern.add("outer", "Abs", inputs=[inner])])
    for match in pattern.match_all(graph):
        match.get("outer").outputs.clear()
        graph.nodes.append(gs.Node("Abs", inputs=match.inputs, outputs=match.outputs))
    gs.export_onnx(graph.cleanup().toposort().copy())

PASS = Pass("double-abs", Stage.CLEAN, run, "By pattern.")
"""


def test_a_pass_may_use_all_of_graphsurgeon(command, install):
    install(SURGERY)
    record = json.loads(command("optimize twice.onnx -o out.onnx --json")[1])
    assert (record["rewrites"][0]["rewrite"], operators("out.onnx")) == ("double-abs", ["Abs", "Exp"])
    for verb in (onnxloop.optimize, onnxloop.compile):
        result = verb(recurrent_model(), "loop.onnx", require_check=True)
        assert not result.left_out and "double-abs" not in {entry.rewrite for entry in result.rewrites}
