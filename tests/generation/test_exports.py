"""The forms in which exports come, the form of the result, and what is refused."""

import json
import shutil

import numpy as np
import onnx
import pytest
from decoder_support import runs_of
from onnx import numpy_helper

import onnxloop
from onnxloop import OnnxloopError
from onnxloop.graph.protos import dims_of, names_of, nested_graphs, nested_nodes
from onnxloop.io import external
from onnxloop.verify.check import Checker
from outer_support import outputs_of


def generates(model, name, case="greedy"):
    return all(outputs_of(model, feed)[0].tolist() == expected for feed, expected in runs_of(name, case))


def configure(folder, **settings):
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("name", ["qwen2", "t5", "whisper"])
def test_the_form_of_the_result(exports, name):
    graph = onnxloop.convert(exports / name).model.graph
    (body,) = nested_graphs(graph)[1:]
    carried = {value.name: dims_of(value.type) for value in body.input[2:]}
    assert carried["token"] == ["batch_size", 1]
    assert not [name for name in carried if ".encoder." in name]
    for scope in (graph, body):
        (choice,) = [node for node in scope.node if node.op_type == "ArgMax"]
        assert [node.op_type for node in scope.node if choice.input[0] in node.output] == ["Gemm"]
    matrices = [numpy_helper.to_array(x) for g in (graph, body) for x in g.initializer if len(x.dims) == 2]
    contents = [min(x.tobytes(), x.T.tobytes()) for x in matrices if x.size > 16]
    assert len(set(contents)) == len(contents)


@pytest.mark.parametrize(("name", "product"), [("llama_4_bits", "MatMulNBits"), ("llama_8_bits", "MatMulInteger")])
def test_a_quantized_output_layer_runs_once_and_on_one_position(exports, name, product):
    count = sum(node.op_type == product for node in onnx.load(exports / name / "model.onnx").graph.node)
    for scope in nested_graphs(onnxloop.convert(exports / name).model.graph):
        products = [node for node in scope.node if node.op_type == product]
        assert len(products) == count
        assert [node.op_type for node in scope.node if products[-1].input[0] in node.output] in (
            ["Gather"],
            ["Reshape"],
        )


def test_weights_that_only_look_tied_stay_apart(exports):
    model = onnxloop.convert(exports / "llama").model
    assert "Gemm" not in [node.op_type for node in nested_nodes(model.graph.node)]


def test_the_layout_of_the_hub_with_variants(copied, exports):
    folder = copied("llama")
    (folder / "onnx").mkdir()
    shutil.copy(exports / "llama_4_bits/model.onnx", folder / "onnx/model_q4.onnx")
    shutil.copy(exports / "llama_8_bits/model.onnx", folder / "onnx/model_quantized.onnx")
    (folder / "model.onnx").rename(folder / "onnx/model.onnx")
    assert generates(onnxloop.convert(folder).model, "llama")
    assert generates(onnxloop.convert(folder / "onnx", set={"variant": "q4"}).model, "llama_4_bits")
    (folder / "onnx/model.onnx").unlink()
    with pytest.raises(OnnxloopError, match=r"several variants \(q4, quantized\)"):
        onnxloop.convert(folder)
    (folder / "onnx/model_q4.onnx").unlink()
    assert generates(onnxloop.convert(folder).model, "llama_8_bits")


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_split_decoder_with_external_data(copied, tmp_path, monkeypatch, on_disk):
    folder = copied("bart")
    (folder / "decoder_model_merged.onnx").unlink()
    onnxloop.convert(folder, tmp_path / "plain.onnx")
    for path in list(folder.glob("*.onnx")):
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=f"{path.name}_data")
    if on_disk:
        monkeypatch.setattr(external, "MOST_BYTES_READ_WHOLE", 0)
        monkeypatch.setattr(external, "MOST_BYTES_READ_OF_LARGE", 0)
    onnxloop.convert(folder, tmp_path / "out.onnx")
    shutil.rmtree(folder)
    assert (tmp_path / "out.onnx.data").exists()
    assert generates(tmp_path / "out.onnx", "bart")
    counts = [len(onnx.load(tmp_path / name).graph.initializer) for name in ("plain.onnx", "out.onnx")]
    assert counts[0] == counts[1]


def test_settings_come_from_the_file_and_set_overrides_them(copied):
    folder = copied("gpt2")
    configure(folder, num_beams=3, max_length=3, temperature=0.1, typical_p=0.5, forced_decoder_ids=[[1, 2]])
    assert generates(onnxloop.convert(folder).model, "gpt2", "beams")
    model = onnxloop.convert(folder, set={"num_beams": "1", "eos_token_id": "null", "max_new_tokens": "2"}).model
    assert names_of(model.graph.input) == ["input_ids", "attention_mask"]
    feed, expected = next(runs_of("gpt2", "no_end"))
    del feed["max_new_tokens"]
    assert np.array_equal(outputs_of(model, feed)[0], np.array(expected)[:, :8])


def test_the_model_configuration_serves_where_there_is_no_other(copied):
    folder = copied("opt")
    settings = json.loads((folder / "generation_config.json").read_text())
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(json.dumps({"text_config": settings, "top_k": None}), "utf-8-sig")
    assert generates(onnxloop.convert(folder).model, "opt")


@pytest.mark.parametrize(
    ("stored", "given", "message"),
    [
        ({"bad_words_ids": [[3]]}, {}, "with bad_words_ids is not supported.*--set bad_words_ids=null"),
        ({}, {"num_return_sequences": 2}, "num_return_sequences"),
        ({"do_sample": True}, {"num_beams": 2}, "beam search with do_sample"),
        ({"min_p": 0.1}, {"do_sample": "True"}, "sampling with min_p"),
        ({"penalty_alpha": 0.6}, {}, "greedy search with penalty_alpha"),
        ({"num_beams": "4"}, {}, "generation_config.json: num_beams must be a whole number"),
        ({}, {"num_beams": 0}, "--set: num_beams must be"),
        ({}, {"num_beams": 41}, "too many"),
        ({}, {"suppress_tokens": "1,x"}, "list of tokens"),
        ({}, {"temperature": 0.5}, "only applies to sampling"),
        ({}, {"forced_eos_token_id": 40}, "only 40 tokens"),
        ({}, {"num_beam": 2}, "no input 'num_beam'"),
        ({}, {"variant": "q4"}, "no variant 'q4'"),
    ],
)
def test_bad_settings_are_refused_by_name(copied, stored, given, message):
    configure(folder := copied("gpt2"), **stored)
    with pytest.raises(OnnxloopError, match=message):
        onnxloop.convert(folder, set=given)


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("gpt2", "model.onnx", None, "optimum-cli export"),
        ("gpt2", "model.onnx", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("gpt2", "generation_config.json", b"{", "not valid JSON"),
        ("gpt2", "generation_config.json", b"[]", "JSON object"),
        ("gpt2", "model.onnx", "t5/encoder_model.onnx", "not a decoder with a key-value cache"),
        ("t5", "encoder_model.onnx", None, "encoder_model.onnx is missing"),
    ],
)
def test_a_broken_folder_is_refused(copied, exports, name, file, content, message):
    (path := copied(name) / file).unlink()
    if content:
        path.write_bytes(content if isinstance(content, bytes) else (exports / content).read_bytes())
    with pytest.raises(OnnxloopError, match=message):
        onnxloop.convert(path.parent)


@pytest.mark.parametrize("file", ["encoder_model.onnx", "decoder_model.onnx", "generation_config.json"])
def test_no_file_of_the_export_is_overwritten(copied, file):
    folder = copied("t5")
    with pytest.raises(OnnxloopError, match="would overwrite the input"):
        onnxloop.convert(folder, folder / file)


def test_the_check_finds_inputs_for_a_narrowed_model(exports):
    narrowed = {"set": {"do_sample": True, "max_new_tokens": 23}, "shape": {"input_ids": "2,T"}}
    model = onnxloop.convert(exports / "gpt2", **narrowed).model
    assert dims_of(model.graph.input[1].type) == [2, "T"]
    with Checker(model, {}) as checker:
        assert {probe.feed["uniform"].shape for probe in checker.probes} == {(2, 23)}


def test_the_preprocessor_tells_the_check_what_sizes_the_encoder_takes(copied):
    folder = copied("whisper")
    encoder = onnx.load(folder / "encoder_model.onnx")
    _, bins, frames = encoder.graph.input[0].type.tensor_type.shape.dim
    bins.dim_param, frames.dim_param = "feature_size", "encoder_sequence_length"
    onnx.save(encoder, folder / "encoder_model.onnx")
    (folder / "preprocessor_config.json").write_text('{"feature_size": 4, "nb_max_frames": 16}')
    with Checker(onnxloop.convert(folder).model, {}) as checker:
        assert {probe.feed["input_features"].shape[1:] for probe in checker.probes} == {(4, 16)}
