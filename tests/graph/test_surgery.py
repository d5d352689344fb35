"""graphsurgeon's interface on our graph, and a model's round trip through an ordinary one."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxloop.graph.exchange import Exchange
from onnxloop.graph.load import load
from onnxloop.graph.protos import name_nodes, stored_tensors
from onnxloop.graph.save import save
from onnxloop.graph.verifier import verify
from support import assert_close, loop, normal, parse, session

TEXT = "g (float[3] x) => (float[3] y) { a = Abs(x) k = Neg(w) b = Add(a, k) y = Exp(b) }"


def test_lists_keep_their_links():
    graph = load(parse(TEXT, w=normal(3))).graph
    absolute, _, add, exp = graph.nodes
    assert (exp.i(), absolute.o(), exp.output.i()) == (add, add, add.output)
    assert not isinstance(graph.tensors()["w"], gs.Variable)
    add.inputs[0] = graph.inputs[0]
    assert not absolute.output.outputs and graph.inputs[0].outputs == [absolute, add]
    y = exp.output
    y.inputs.clear()
    assert not exp.outputs
    graph.layer(op="Mul", inputs=[add.output, np.ones(3, np.float32)], outputs=[y])
    graph.outputs.append(add.output)
    verify(graph.fold_constants().cleanup().toposort())
    assert [node.op for node in graph.nodes] == ["Add", "Mul"]
    np.testing.assert_array_equal(add.inputs[1].values, -normal(3))


def test_a_long_chain_on_one_weight_is_built_and_sorted():
    graph = load(parse(TEXT, w=normal(3))).graph
    (last,), weight = graph.inputs, graph.tensors()["w"]
    for _ in range(5000):
        (last,) = graph.layer(op="Add", inputs=[last, weight], outputs=["sum"])
    graph.outputs = [last]
    graph.nodes.reverse()
    verify(graph.cleanup().toposort())
    assert len(graph.nodes) == len(weight.outputs) == 5000


def test_an_ordinary_graph_loses_nothing():
    signature = "(int64 n, float[40] x, float[40] bias, seq(float[2]) s, optional(float[2]) o) => (float[40] y)"
    weights = {"w": normal(40), "bias": normal(40, seed=1)}
    body = "m = Mul(h, w) h2 = Add(m, bias)"
    model = loop(signature, ["float[40] h = e -> h2 -> y"], body, before="e = Add(x, w)", **weights)
    model.doc_string = model.graph.node[0].doc_string = model.graph.input[0].doc_string = "kept"
    for holder in (model, model.graph, model.graph.node[0]):
        holder.metadata_props.add(key="a", value="b")
    name_nodes(model)
    exchange = Exchange(model)
    graph = exchange.imported()
    assert type(graph) is gs.Graph and graph.tensors()["w"].values.shape == (40,)
    result = exchange.exported(graph.fold_constants().cleanup().toposort())
    onnx.checker.check_model(result)
    assert result == exchange.exported(exchange.imported())
    assert (result.doc_string, result.metadata_props) == ("kept", model.metadata_props)
    assert (result.graph.input, result.graph.metadata_props) == (model.graph.input, model.graph.metadata_props)
    assert result.graph.node[0] == model.graph.node[0]
    assert sorted(tensor.name for tensor in stored_tensors(result)) == ["bias", "w"]
    feed = {"n": np.array(2), "x": normal(40), "bias": normal(40, seed=2), "s": []}
    assert_close(session(result).run(None, feed), session(model).run(None, feed))


def test_a_shadowed_weight_and_one_on_disk_survive():
    model = loop("(int64 n, float[3] x) => (float[3] y)", ["float[3] h = e -> h2 -> y"], "h2 = Mul(h, w)", w=normal(3),
                 before="e = Add(x, w)")  # fmt: skip
    model.graph.node[1].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(normal(3, seed=1), "w"))
    exchange, feed = Exchange(model), {"n": np.array(2), "x": normal(3)}
    result = exchange.exported(exchange.imported())
    assert_close(session(result).run(None, feed), session(save(load(model))).run(None, feed))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights.bin", 0, 12)
    model.graph.initializer[0].ClearField("raw_data")
    exchange = Exchange(model)
    assert list(exchange.exported(exchange.imported()).graph.initializer) == [model.graph.initializer[0]]
