"""A converted decoder generates what transformers did."""

import numpy as np
import onnx
import onnxruntime
import pytest
from decoder_support import FOLDER, RECORDED, runs_of, settings_of

import onnxloop
from outer_support import outputs_of


def pairs():
    """Every setting on a decoder and on an encoder-decoder; on the others, greedy search and one more."""
    for number, (name, recorded) in enumerate(RECORDED.items()):
        cases = list(recorded["cases"])
        some = {"greedy", cases[2 * number % len(cases)]}
        yield from ((name, case) for case in cases if FOLDER or name in ("gpt2", "bart") or case in some)


def session_of(model):
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


@pytest.mark.parametrize(("name", "case"), list(pairs()))
def test_converted(exports, name, case):
    model = onnxloop.convert(exports / name, set=settings_of(name, case)).model
    onnx.checker.check_model(model, full_check=True)
    session = session_of(model)
    for feed, expected in runs_of(name, case):
        assert session.run(["sequences"], feed)[0].tolist() == expected


@pytest.mark.parametrize("verb", ["optimize", "compile"])
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("llama", "everything"),
        ("whisper", "beams"),
        ("gpt2", "top_p"),
        ("t5_8_bits", "greedy"),
        ("llama_4_bits", "greedy"),
    ],
)
def test_rewritten_under_the_check(exports, tmp_path, name, case, verb):
    rewrite = getattr(onnxloop, verb)
    result = rewrite(exports / name, tmp_path / "out.onnx", set=settings_of(name, case), require_check=True)
    assert [fault for fault in result.left_out if "the speed" not in fault.reason] == []
    options = onnxruntime.SessionOptions()
    if result.library_path:
        options.register_custom_ops_library(str(result.library_path))
    session = onnxruntime.InferenceSession(result.output, options, providers=["CPUExecutionProvider"])
    for feed, expected in runs_of(name, case):
        assert session.run(None, feed)[0].tolist() == expected


@pytest.mark.parametrize("case", ["sampling", "top_k", "top_p", "sampling_everything"])
@pytest.mark.parametrize("name", ["llama", "marian"])
def test_each_token_is_drawn_with_the_probability_that_transformers_gives_it(exports, name, case):
    probabilities = np.array(RECORDED[name]["cases"][case]["runs"][0]["probabilities"])
    tokens, sums = np.flatnonzero(probabilities > 1e-4), probabilities.cumsum()
    numbers = np.concatenate([sums[tokens] - probabilities[tokens] + 2e-5, sums[tokens] - 2e-5, [0, -1, 1, 2]])
    feed, _ = next(runs_of(name, case))
    feed = {key: x[:1].repeat(len(numbers), 0) if x.ndim else x for key, x in feed.items()}
    feed["uniform"][:, 0] = numbers
    (sequences,) = outputs_of(onnxloop.convert(exports / name, set=settings_of(name, case)).model, feed)
    drawn = sequences[:, feed.get("decoder_input_ids", feed["input_ids"]).shape[1]]
    assert drawn[:-4].tolist() == [*tokens, *tokens]
    assert (probabilities[drawn[-4:]] > 0).all()


@pytest.mark.parametrize("case", ["no_end", "beams", "top_k"])
def test_no_new_token_leaves_the_prompt_and_one_needs_no_step(exports, case):
    session = session_of(onnxloop.convert(exports / "gpt2", set=settings_of("gpt2", case)).model)
    feed, expected = next(runs_of("gpt2", case))
    for count in (-(2**63), 0, 1):
        some = {"uniform": feed["uniform"][:, : max(count, 0)]} if "uniform" in feed else {}
        (sequences,) = session.run(None, feed | some | {"max_new_tokens": np.array(count)})
        assert sequences.shape == (4, 6 + max(count, 0))
        assert sequences[:, :6].tolist() == feed["input_ids"].tolist()
        assert case == "beams" or sequences.tolist() == [row[: sequences.shape[1]] for row in expected]


@pytest.mark.parametrize("name", ["bart", "gpt2", "gpt_bigcode", "gptj", "marian", "opt", "whisper"])
def test_running_past_the_table_of_positions_is_an_error(exports, name):
    session = session_of(onnxloop.convert(exports / name, set={"eos_token_id": None}).model)
    feed, _ = next(runs_of(name, "no_end"))
    room = 48 - feed.get("decoder_input_ids", feed.get("input_ids")).shape[1] + 1  # the last token is not read
    assert session.run(None, feed | {"max_new_tokens": np.array(room)})[0].shape[1] == 49
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        session.run(None, feed | {"max_new_tokens": np.array(room + 1)})
