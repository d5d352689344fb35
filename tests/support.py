"""Models in ONNX text, and the comparison of a rewritten model with its original."""

import re
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort

from onnxloop.graph.protos import GENERAL
from onnxloop.passes.journal import Journal, Settings
from onnxloop.passes.ort.lower_loops import lower_loops
from onnxloop.passes.pipeline import PASSES, Stage, optimize_model, rewritten
from onnxloop.verify.compare import scales

STEPS = (0, 1, 7)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def parse(text, opset=17, **weights):
    """A model from the text of its graph. Keywords become initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    for node in nodes(model.graph):
        if not node.domain:
            node.ClearField("domain")  # the parser sets it to "", which compares unequal to leaving it out
    return model


def session(model, library=None, threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if library:
        options.register_custom_ops_library(str(library))
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g") and attribute.g.name != GENERAL:
                yield from nodes(attribute.g)


def usual(model):
    """The nodes that usual inputs run in place of the main graph's, less the views that hide dimension names."""
    versions = [a.g for node in model.graph.node if node.name == "version" for a in node.attribute]
    graph = next((graph for graph in versions if graph.name != GENERAL), model.graph)
    inputs = {value.name for value in model.graph.input}
    shapes = {
        (node.input[0], node.output[0]) for node in graph.node if node.op_type == "Shape" and node.input[0] in inputs
    }
    views = {tuple(node.input) for node in graph.node if node.op_type == "Reshape"} & shapes
    kept = [node for node in graph.node if tuple(node.input) not in views and (*node.input, *node.output) not in views]
    return onnx.GraphProto(node=kept)


def operators(model):
    return Counter(node.op_type for node in nodes(model.graph))


def per_step(model):
    """The operators inside loops."""
    loops = [node for node in nodes(model.graph) if node.op_type in ("Loop", "Scan")]
    return Counter(inner.op_type for loop in loops for a in loop.attribute if a.HasField("g") for inner in nodes(a.g))


def assert_close(got, expected):
    assert len(got) == len(expected)
    for a, b in zip(got, expected, strict=True):
        if isinstance(b, list):
            assert_close(a, b)
        elif b.size == 0:  # ONNX Runtime's own shape after zero steps depends on annotations
            assert a.size == 0
        elif b.dtype.kind == "f":
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            scale = scales(b)
            np.testing.assert_allclose(a / scale, b / scale, rtol=0, atol={2: 4e-3, 4: 2e-5, 8: 1e-11}[b.itemsize])
        else:
            np.testing.assert_array_equal(a, b, strict=True)


def before_kernels(model, settings, journal):
    """What the kernel compiler starts from."""
    result = rewritten(model, settings, journal, stays_outside=lambda node: False)
    for version in result.versions:
        lower_loops(version.graph)
    return result.written(journal)


def optimized(model, feeds, for_kernels=False, **settings):
    """The optimized model and the journal, once it has matched the original on every feed.

    Tests count operators, so loops only get a second copy in blocks where a budget is named.
    """
    journal = Journal()
    if "memory_budget" not in settings:
        settings["skip"] = frozenset({"blocks", *settings.get("skip", ())})
    result = (before_kernels if for_kernels else optimize_model)(model, Settings(**settings), journal)
    onnx.checker.check_model(result)
    before, after = session(model), session(result)
    for feed in feeds:
        assert_close(after.run(None, feed), before.run(None, feed))
    return result, journal


def all_but(*names):
    """For `skip`: every pass except the named ones and the clean-up."""
    return frozenset(entry.name for entry in PASSES if entry.stage > Stage.CLEAN and entry.name not in names)


def reasons(journal, rewrite):
    """Why a rewrite declined, as one text."""
    return "; ".join(entry.detail for entry in journal.entries if entry.rewrite == rewrite and not entry.done)


def loop(signature, states, body, opset=17, before="", after="", limit="n", start="", **weights):
    """A model of one Loop, whose body sees the step as `i` and sets `on` if it is to stop early.

    `states` lists "type name = initial -> next -> final" for carries, then "type element -> stacked" for stacks.
    """
    parts = [[word.strip() for word in state.replace("=", "->").split("->")] for state in states]
    carries = [part for part in parts if len(part) == 4]
    inputs = ["int64 i", "bool go", *(part[0] for part in carries)]
    returned = [("bool", "on" if re.search(r"\bon =", body) else "go")]
    returned += [(part[0].rpartition(" ")[0], part[-2].rpartition(" ")[2]) for part in parts]
    copies = " ".join(f"out{k} = Identity({name})" for k, (_, name) in enumerate(returned))
    outputs = [f"{kind} out{k}" for k, (kind, _) in enumerate(returned)]
    operands = [limit, start, *(part[1] for part in carries)]
    text = f"""g {signature} {{ {before}
        {", ".join(part[-1] for part in parts)} = Loop({", ".join(operands)})
            <body = b ({", ".join(inputs)}) => ({", ".join(outputs)}) {{ {body} {copies} }}>
        {after} }}"""
    return parse(text, opset, **weights)
