"""Export tiny random decoders with Optimum, and record what transformers generates from them.

    python tests/generation/record_decoders.py FOLDER [--pack]
    ONNXLOOP_DECODERS=FOLDER pytest tests/generation

It needs torch, transformers 4.57, optimum-onnx[onnxruntime] and onnx-ir, but not onnxloop. `--pack` also rewrites the
archive that the tests use otherwise.
"""

import argparse
import copy
import json
import shutil
import tarfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from optimum.exporters.onnx import onnx_export_from_model
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSeq2SeqLM

VOCABULARY, POSITIONS, NEW_TOKENS, PAD = 40, 48, 12, 0
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": PAD}
CAUSAL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": POSITIONS}
GATED = CAUSAL | {"intermediate_size": 16, "num_key_value_heads": 1}
PAIRED = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "decoder_start_token_id": 1}
PAIRED |= {
    f"{side}_{size}": n for side in ("encoder", "decoder") for size, n in (("attention_heads", 2), ("ffn_dim", 16))
}
TRANSLATOR = PAIRED | {"max_position_embeddings": POSITIONS, "forced_eos_token_id": None}
ARCHITECTURES = {
    "bart": TRANSLATOR,
    "bloom": CAUSAL,
    "falcon": CAUSAL,
    "gemma": GATED | {"head_dim": 8},
    "gpt2": CAUSAL | {"n_inner": 16},
    "gpt_bigcode": CAUSAL | {"n_inner": 16},
    "gpt_neox": CAUSAL | {"intermediate_size": 16},
    "gptj": CAUSAL | {"n_inner": 16, "rotary_dim": 4},
    "llama": GATED,
    "m2m_100": TRANSLATOR,
    "marian": TRANSLATOR,
    "opt": CAUSAL | {"ffn_dim": 16, "word_embed_proj_dim": 16},
    "phi": CAUSAL | {"intermediate_size": 16},
    "qwen2": GATED | {"tie_word_embeddings": True},
    "t5": {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 1},
    "whisper": PAIRED
    | {"num_mel_bins": 4, "max_source_positions": 8, "max_target_positions": POSITIONS, "begin_suppress_tokens": None},
}
QUANTIZED = ("llama", "t5")


def settings_around(end, other, first, common):
    """The tokens are ones that the model does generate, so that each setting has an effect."""
    bans = {"suppress_tokens": [common, VOCABULARY + 5], "begin_suppress_tokens": [first]}
    forced = {"forced_bos_token_id": 7, "forced_eos_token_id": 9}
    everything = bans | forced | {"repetition_penalty": 1.3, "no_repeat_ngram_size": 3, "min_length": 9}
    return {
        "greedy": {},
        "no_end": {"eos_token_id": None},
        "two_ends_no_pad": {"eos_token_id": [end, other], "pad_token_id": None},
        "suppressed": bans,
        "forced": forced,
        "forced_then_suppressed": forced | {"begin_suppress_tokens": list(range(10, VOCABULARY))},
        "min_length": {"min_length": 11},
        "min_new_tokens": {"min_new_tokens": 7, "min_length": 30},
        "repetition": {"repetition_penalty": 2.5},
        "unigrams": {"no_repeat_ngram_size": 1},
        "bigrams": {"no_repeat_ngram_size": 2},
        "everything": everything,
        "beams": {"num_beams": 3},
        "beams_no_end": {"num_beams": 2, "eos_token_id": None},
        "beams_two_ends": {"num_beams": 3, "eos_token_id": [end, other], "pad_token_id": 3},
        "beams_early": {"num_beams": 2, "early_stopping": True, "length_penalty": 2.0},
        "beams_never": {"num_beams": 2, "early_stopping": "never", "length_penalty": 1.5},
        "beams_short": {"num_beams": 4, "length_penalty": -0.5},
        "beams_everything": everything | {"num_beams": 4},
        "sampling": {"do_sample": True, "top_k": 0},
        "top_k": {"do_sample": True, "temperature": 1.7, "top_k": 5},
        "top_p": {"do_sample": True, "temperature": 2.0, "top_p": 0.7},
        "sampling_everything": everything | {"do_sample": True, "temperature": 1.5, "top_k": 9, "top_p": 0.9},
    }


def random_model(name):
    config = transformers.AutoConfig.for_model(name, **COMMON | ARCHITECTURES[name])
    kind, task = transformers.AutoModelForCausalLM, "text-generation"
    if name == "whisper":
        kind, task = transformers.AutoModelForSpeechSeq2Seq, "automatic-speech-recognition"
    elif config.is_encoder_decoder:
        kind, task = transformers.AutoModelForSeq2SeqLM, "text2text-generation"
    torch.manual_seed(0)
    model = kind.from_config(config).eval()
    for weight in model.parameters():  # large, so that the context matters, and of few values, so that they pack well
        noise = torch.randint(-3, 4, weight.shape) / 4
        weight.data.copy_(noise if weight.ndim > 1 else weight.data.round() + noise / 4)
    return model, f"{task}-with-past"


def feeds_for(model):
    """Rows of several lengths, and a prompt of one token: only then is a first token forced."""
    random = np.random.default_rng(0)
    mask = (np.arange(6) < np.array([[6], [2], [4], [5]])).astype(np.int64)
    ids = random.integers(3, VOCABULARY, mask.shape) * mask
    if not model.config.is_encoder_decoder:
        padded = {"input_ids": ids[:, ::-1].copy(), "attention_mask": mask[:, ::-1].copy()}
        return [padded, {"input_ids": ids[:2, :1], "attention_mask": mask[:2, :1]}]
    source = {"input_ids": ids, "attention_mask": mask}
    if model.main_input_name == "input_features":
        source = {"input_features": random.integers(-8, 9, (4, 4, 16)).astype(np.float32) / 4}
    prompts = np.hstack([np.ones((4, 1), np.int64), random.integers(3, VOCABULARY, (4, 2))])
    short = {name: value[:2] for name, value in source.items()} | {"decoder_input_ids": prompts[:2, :1]}
    return [source | {"decoder_input_ids": prompts}, short]


def generate(model, feed, settings):
    """One case. A draw is made from `uniform`, by cumulative probability in token order."""
    rows = len(next(iter(feed.values())))
    uniform = np.random.default_rng(1).integers(0, 1000, (rows, NEW_TOKENS)) / 1000
    probabilities = []

    def draw(weights, num_samples):
        marks = torch.tensor(uniform[:, [len(probabilities)]])
        probabilities.append(weights[0].tolist())
        return (weights.double().cumsum(1) <= marks).sum(1, keepdim=True)

    tensors = {name: torch.tensor(value) for name, value in feed.items()}
    with mock.patch("torch.multinomial", draw):
        sequences = transformers.GenerationMixin.generate(model, **tensors, max_new_tokens=NEW_TOKENS, **settings)
    drawn = {"uniform": uniform.tolist(), "probabilities": probabilities[0]} if probabilities else {}
    return {"sequences": sequences.tolist(), **drawn}


def write_cases(folder, model, feeds, settings):
    cases = {name: {"set": s, "runs": [generate(model, feed, s) for feed in feeds]} for name, s in settings.items()}
    feeds = [{name: value.tolist() for name, value in feed.items()} | {"max_new_tokens": NEW_TOKENS} for feed in feeds]
    (folder / "cases.json").write_text(json.dumps({"feeds": feeds, "cases": cases}))


def record(name, root):
    model, task = random_model(name)
    feeds = feeds_for(model)
    new = np.array(generate(model, feeds[0], {"eos_token_id": None})["sequences"])[:, -NEW_TOKENS:]
    shared = Counter(token for row in new[:, 1:].tolist() for token in sorted(set(row) - {PAD, 7, 9}))
    end, other, common, *_ = [token for token, _ in shared.most_common()] + [4, 5]
    model.generation_config.eos_token_id = end
    shapes = {"feature_size": 4, "nb_max_frames": 16} if name == "whisper" else {}
    onnx_export_from_model(copy.deepcopy(model), root / name, task=task, do_validation=False, **shapes)  # it edits it
    settings = settings_around(end, other, int(new[0, 0]), common)
    write_cases(root / name, model, feeds, settings)
    for bits in (8, 4) if name in QUANTIZED else ():
        quantized = quantize(root / name, root / f"{name}_{bits}_bits", bits)
        write_cases(root / f"{name}_{bits}_bits", quantized, feeds, {"greedy": {}, "bigrams": settings["bigrams"]})


def quantize(source, target, bits):
    """The quantized export, run by Optimum."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*merged*"))
    for path in sorted(target.glob("*.onnx")):
        if bits == 8:
            quantize_dynamic(source / path.name, path, reduce_range=True)  # 8-bit sums saturate on some CPUs
        else:
            quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16)
            quantizer.process()
            onnx.save(quantizer.model.model, path)
    kind = ORTModelForCausalLM if (target / "model.onnx").exists() else ORTModelForSeq2SeqLM
    return kind.from_pretrained(target)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pack", action="store_true")
    args = parser.parse_args()
    for name in ARCHITECTURES:
        record(name, args.folder)
    if args.pack:
        with tarfile.open(Path(__file__).with_name("decoders.tar.xz"), "w:xz", preset=9) as archive:
            for path in sorted(args.folder.glob("*/*")):
                archive.add(path, path.relative_to(args.folder))


if __name__ == "__main__":
    main()
