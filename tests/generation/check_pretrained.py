"""Compile a pretrained T5 as users would, and compare its tokens with those of transformers.

    python tests/generation/check_pretrained.py FOLDER

It needs the network, torch, transformers and optimum-onnx. The export and the results are written into FOLDER.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import onnxloop

CHECKPOINT, NEW_TOKENS = "google-t5/t5-small", 24
PROMPTS = ["translate English to German: The house is wonderful.", "translate English to French: Good morning."]

folder = Path(sys.argv[1])
export = ["optimum-cli", "export", "onnx", "-m", CHECKPOINT, "--task", "text2text-generation-with-past", folder / "t5"]
subprocess.run(export, check=True)
tokenizer, model = AutoTokenizer.from_pretrained(CHECKPOINT), AutoModelForSeq2SeqLM.from_pretrained(CHECKPOINT)
feed = dict(tokenizer(PROMPTS, padding=True, return_tensors="np"))
feed["decoder_input_ids"] = np.full((len(PROMPTS), 1), model.generation_config.decoder_start_token_id)

for verb, settings, gates in (
    (onnxloop.compile, {}, {"require_check": True}),
    (onnxloop.convert, {"num_beams": 3}, {}),
):
    result = verb(folder / "t5", folder / "t5.onnx", set=settings, **gates)
    options = onnxruntime.SessionOptions()
    if result.library_path:
        options.register_custom_ops_library(str(result.library_path.resolve()))
    session = onnxruntime.InferenceSession(result.output, options, providers=["CPUExecutionProvider"])
    (sequences,) = session.run(None, feed | {"max_new_tokens": np.array(NEW_TOKENS)})
    expected = model.generate(
        **{name: torch.tensor(x) for name, x in feed.items()}, max_new_tokens=NEW_TOKENS, **settings
    )
    print(tokenizer.batch_decode(sequences, skip_special_tokens=True))
    np.testing.assert_array_equal(sequences, expected.numpy())
