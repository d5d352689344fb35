import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from onnxloop.errors import OnnxloopError
from onnxloop.graph.load import load
from onnxloop.graph.save import save
from onnxloop.passes.journal import Journal, Settings
from onnxloop.passes.pipeline import optimize_model
from support import STEPS, assert_close, loop, nodes, normal, optimized, parse, session

SIMPLE = "g (float[N,3] x) => (float[N,3] y) { e = Mul(x, w) y = Sin(e) }"


def assert_lossless(model):
    """Loading and saving changes nothing, and neither do the passes where there is nothing to rewrite."""
    before = model.SerializeToString()
    assert save(load(model)) == model
    assert optimize_model(model, Settings(), Journal()) == model
    assert model.SerializeToString() == before


def test_metadata_and_doc_strings():
    model = parse(SIMPLE, w=normal(3))
    graph = model.graph
    graph.value_info.append(helper.make_tensor_value_info("e", TensorProto.FLOAT, ["N", 3]))
    model.ir_version, model.domain, model.model_version, model.producer_name = 10, "example", 3, "someone"
    graph.node[0].name = "product"
    graph.input[0].type.denotation, graph.input[0].type.tensor_type.shape.dim[0].denotation = "IMAGE", "DATA_BATCH"
    for number, part in enumerate(
        [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    ):
        part.doc_string = f"part {number}"
        part.metadata_props.add(key="number", value=str(number))
    assert_lossless(model)


def test_an_overridable_initializer():
    assert_lossless(parse(SIMPLE.replace("x)", "x, float[3] w)", 1), w=normal(3)))


@pytest.mark.parametrize(
    "text",
    [
        "g (seq(float[N,3]) s, float[N,3] x) => (seq(float[N,3]) y) { y = SequenceInsert(s, x) }",
        "g (optional(float[3]) x) => (float[3] y) { y = OptionalGetElement(x) }",
        "g (float[3] x) => (optional(float[3]) y) { y = Optional(x) }",
        "g (map(int64, float[]) x) => (map(int64, float[]) x) { }",
    ],
)
def test_other_kinds_of_values(text):
    assert_lossless(parse(text))


def test_functions_and_unknown_domains_with_every_kind_of_attribute():
    model = parse("g (float[3] x) => (float[3] y) { a = local.Twice(x) y = custom.Thing(a, , x) }")
    model.opset_import.extend([helper.make_opsetid("local", 1), helper.make_opsetid("custom", 7)])
    body = [helper.make_node("Add", ["p", "p"], ["q"])]
    model.functions.append(helper.make_function("local", "Twice", ["p"], ["q"], body, model.opset_import[:1]))
    tensor, kind = onnx.numpy_helper.from_array(normal(2), "t"), helper.make_tensor_type_proto(TensorProto.FLOAT, [2])
    sparse = helper.make_sparse_tensor(tensor, onnx.numpy_helper.from_array(np.array([0, 3])), [5])
    values = [1, 0.1, "text", b"\xff", tensor, sparse, kind]
    attributes = model.graph.node[1].attribute
    attributes.extend(helper.make_attribute(f"a{k}", v) for k, v in enumerate([*values, *([v] for v in values)]))
    attributes.extend(
        onnx.AttributeProto(name=f"no_{kind}", type=kind) for kind in ("INTS", "FLOATS", "STRINGS", "GRAPHS")
    )
    assert_lossless(model)


@pytest.mark.parametrize("name", [name for name in TensorProto.DataType.keys() if name != "UNDEFINED"])  # noqa: SIM118
def test_every_dtype(name):
    model = parse("g () => (float y) { y = custom.Read(a, b) }")
    model.opset_import.add(domain="custom", version=1)
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(name))
    for label, items in (("a", [1, 1, 0]), ("b", [0, 1, 1])):
        array = np.array(list(map(str, items)) if name == "STRING" else items).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, label))
    assert_lossless(model)


def test_a_sparse_initializer():
    model = parse(SIMPLE)
    values, indices = onnx.numpy_helper.from_array(normal(2), "w"), onnx.numpy_helper.from_array(np.array([0, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    assert_lossless(model)


def test_external_data_is_not_touched(tmp_path):
    onnx.save(parse(SIMPLE, w=normal(3)), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    model = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    assert save(load(model)) == model


def test_weights_that_are_listed_as_inputs_before_ir_4():
    model = parse(SIMPLE.replace("x)", "x, float[3] w)", 1), opset=11, w=normal(3))
    model.ir_version = 3
    optimized(model, [{"x": normal(2, 3)}])


def test_a_weight_is_stored_once_however_many_bodies_read_it():
    branch = "() => (float[64] {0}) {{ {0} = {1}(h, w) }}"
    body = f"""c = Cast<to = 9>(i)
        h2 = If(c) <then_branch = t {branch.format("a", "MatMul")}, else_branch = e {branch.format("b", "MatMul")}>"""
    options = {"after": "y = MatMul(last, w)", "w": normal(64, 64)}
    model = loop("(int64 n, float[64] x) => (float[64] y)", ["float[64] h = x -> h2 -> last"], body, **options)
    assert save(load(model)).ByteSize() < 1.1 * model.ByteSize()


def test_shadowed_names_keep_their_meaning_and_are_written_unique():
    text = """g (int64 n, float[3] x) => (float[3] y) {
        last = Loop(n, , x) <body = b (int64 n, bool go, float[3] x) => (bool on, float[3] h) <float[3] w = {1, 2, 3}> {
            on = Identity(go) h = Add(x, w)
        }>
        y = Mul(last, w)
    }"""
    model = parse(text, w=normal(3))
    result = save(load(model))
    graphs = [result.graph, result.graph.node[0].attribute[0].g]
    names = [value.name for graph in graphs for value in (*graph.input, *graph.initializer)]
    names += [name for node in nodes(result.graph) for name in node.output]
    assert len(names) == len(set(names))
    for feed in ({"n": np.array(n), "x": normal(3)} for n in STEPS):
        assert_close(session(result).run(None, feed), session(model).run(None, feed))


def test_outputs_keep_their_names_whatever_becomes_of_their_values():
    text = "g (float[3] x) => (float[3] a, float[3] b, float[3] c, float[3] d, float[3] x) {"
    model = parse(text + "a = Identity(x) b = Exp(x) c = Exp(x) d = Exp(w) }", w=normal(3))
    assert optimized(model, [{"x": normal(3)}])[0].graph.output == model.graph.output


@pytest.mark.parametrize(("lines", "message"), [("y = Exp(z)", "nothing defines"), ("a = Exp(y) y = Exp(a)", "cycle")])
def test_a_broken_graph_is_refused(lines, message):
    with pytest.raises(OnnxloopError, match=message):
        load(parse(f"g (float x) => (float y) {{ {lines} }}"))
