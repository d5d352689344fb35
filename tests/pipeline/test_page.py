"""The HTML report: what it says of each node, and how Chromium shows it."""

import shutil
from itertools import combinations

import pytest
from doc_examples import ROOT, recurrent_model

import onnxloop
from onnxloop.graph.protos import nested_graphs
from onnxloop.report.drawing import fate_before

NAME = '</title></svg></style><img src=x onerror="document.title=1"><script>alert(1)</script>&amp;'


def fates(history):
    return {box.label: fate_before(box) for box in history.before if box.node}


def test_each_node_is_followed_to_its_fate(tmp_path):
    (loop,) = onnxloop.inspect(recurrent_model(), portable=True, html=tmp_path / "r.html").histories
    moved = dict.fromkeys(["Sub", "Sigmoid", "Cos"], "ahead") | {"Softplus": "behind"}
    moved |= dict.fromkeys(["Identity", "Gather"], "removed")
    assert fates(loop) == moved | dict.fromkeys(["Mul", "Add", "Sin"], "kept") and not loop.compiled
    (loop,) = onnxloop.inspect(recurrent_model(), skip="hoist", html=tmp_path / "r.html").histories
    assert loop.compiled and fates(loop)["Cos"] == fates(loop)["Sin"] == "fused"


def test_a_copy_for_long_inputs_does_not_take_the_loops_place(tmp_path):
    plain, copied = (
        onnxloop.inspect(ROOT / "models/slstm/model.onnx", portable=True, html=tmp_path / "r.html", skip=skip).histories
        for skip in ("blocks", "")
    )
    assert len(copied) > len(plain) and fates(copied[0]) == fates(plain[0])


def test_a_loop_that_is_gone_names_the_pass(tmp_path):
    page = tmp_path / "r.html"
    onnxloop.inspect(recurrent_model(), portable=True, shape={"x": [3, 4]}, unroll=True, html=page)
    assert "No loop is left after unroll" in page.read_text()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of a model whose every name is markup, with an operator that no rewrite takes."""
    model = recurrent_model()
    for graph in nested_graphs(model.graph):
        graph.name = NAME
        for value in [*graph.input, *graph.output, *graph.initializer]:
            value.name += NAME
        for number, node in enumerate(graph.node):
            node.name = f"{NAME}{number}\0"
            node.input[:], node.output[:] = ([name + NAME for name in names] for names in (node.input, node.output))
            if node.op_type == "Cos":
                node.op_type = "RandomUniformLike"
    path = tmp_path_factory.mktemp("page") / "report.html"
    onnxloop.optimize(model, html=path)
    return path


def test_names_are_escaped(report):
    text = report.read_text()
    assert "&lt;script&gt;" in text and not any(part in text for part in ("<script", "<img", "\0", "http:", "https:"))


def test_in_chromium(report):
    api = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    with api.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(report.as_uri())
        assert (requests, complaints, page.locator("script, img").count()) == ([report.as_uri()], [], 0)
        assert page.inner_text("h1") == NAME and NAME in page.inner_text(".loop summary")
        assert "it is random" in page.inner_text(".obstacles") and page.locator(".body .blocked").count() == 1
        assert (page.locator(".bar").count(), page.locator(".chart .peak").count()) == (4, 2)

        fill = "shape => getComputedStyle(shape).fill"
        colours = {page.locator(f".body .{fate} rect").first.evaluate(fill) for fate in ("ahead", "behind", "kept")}
        assert len(colours) == 3
        measure = "shapes => shapes.map(shape => shape.getBoundingClientRect().toJSON())"
        boxes, labels = (page.locator(f".body {part}").evaluate_all(measure) for part in ("rect", "text"))
        assert len(boxes) > 15 and all(
            0 < text["width"] < box["width"] for box, text in zip(boxes, labels, strict=True)
        )
        for a, b in combinations(boxes, 2):
            assert a["right"] <= b["left"] or b["right"] <= a["left"] or abs(a["top"] - b["top"]) >= a["height"]

        page.set_viewport_size({"width": 380, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        page.click(".loop summary")
        assert not page.locator(".body").first.is_visible()
