import onnxloop
from support import parse


def test_an_input_of_unknown_rank_is_no_flaw():
    model = parse("g (float[N] x) => (float[N] y) { a = Identity(x) y = Sin(a) }")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    result = onnxloop.optimize(model)
    assert [node.op_type for node in result.model.graph.node] == ["Sin"]
    assert not result.left_out and not result.model.graph.input[0].type.tensor_type.HasField("shape")
