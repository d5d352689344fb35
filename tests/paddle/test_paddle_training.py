"""What the forward loop of a training program keeps for the backward one."""

import pytest
from paddle_support import edited, first, outputs_of, recordings, refusal

import onnxloop
from onnxloop.graph.loop import Loop
from onnxloop.memory.liveness import loop_liveness
from onnxloop.passes.journal import Settings
from onnxloop.passes.prepare import prepare
from onnxloop.passes.rewriting import Context
from onnxloop_converters.paddle import convert

ELMAN = "models/train_reverse"  # fc_0.tmp_4 = tanh(x @ fc_0.w_0 + static_rnn_0@mem_0 @ fc_0.w_1 + fc_0.b_0)


def kept(outputs):
    """The forward loop's stacks, each with the types of the Paddle ops that read it."""
    graph = prepare(convert(recordings()[ELMAN], outputs), Context("loops", Settings())).graph
    forward = next(node for node in graph.walk() if isinstance(node, Loop))
    return {
        stack.element.name.removesuffix("_out"): {reader.name.partition(":")[0] for reader in stack.readers}
        for stack in loop_liveness(forward).kept
    }


def test_a_forward_op_alone_keeps_only_its_output():
    assert kept(["mean_0.tmp_0"]) == {"fc_0.tmp_4": {"elementwise_sub"}}


def test_only_what_the_wanted_gradients_read_is_kept():
    output = {"fc_0.tmp_4": {"elementwise_sub", "tanh_grad"}}
    assert kept(["x@GRAD", "fc_0.w_0@GRAD"]) == output
    assert kept(["fc_0.w_1@GRAD"]) == output | {"static_rnn_0@mem_0": {"mul_grad"}}


def test_inspect_tells_which_backward_op_needs_what():
    result = onnxloop.inspect(recordings()[ELMAN], outputs=["fc_0.w_1@GRAD"])
    text = str(result)
    assert "static_rnn_0@mem_0" in text
    assert "mul_grad:" in text


def rename_an_output(blocks):
    next(slot for slot in first(blocks[0], "recurrent_grad").inputs if slot.slot == "outputs").names[0] = "other"


def repeated(kind):
    def edit(blocks):
        twin = blocks[0].ops.add()
        twin.CopyFrom(first(blocks[0], kind))
        body = next(attribute for attribute in twin.attrs if attribute.name == "sub_block")
        blocks.add().CopyFrom(blocks[body.block])
        body.block = len(blocks) - 1

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (rename_an_output, "outputs ['other'], and there are none"),
        (repeated("recurrent"), "and there are 2"),
        (repeated("recurrent_grad"), "several recurrent_grad ops belong to the one recurrent op"),
    ],
)
def test_a_gradient_op_needs_exactly_one_partner(edit, message, tmp_path):
    assert message in refusal(edited(ELMAN, tmp_path, edit), outputs_of(ELMAN))


def test_unnamed_outputs_are_refused_with_a_suggestion():
    assert "--outputs mean_0.tmp_0,fc_0.w_1@GRAD," in refusal(recordings()[ELMAN])
