"""Transcribe a WAV file with Whisper, in one call of one model.

    pip install transformers soundfile soxr
    optimum-cli export onnx -m openai/whisper-tiny whisper/
    python examples/transcribe.py whisper/ speech.wav

transformers only makes the features and the text, and needs no PyTorch for that.
"""

import argparse

import numpy as np
import soundfile
import soxr
from transformers import WhisperProcessor

import onnxloop

MOST_TOKENS = 440  # for each piece: Whisper has 448 positions

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("export")
parser.add_argument("audio")
parser.add_argument("--language", default="en", help='the code of what is spoken; "" for an English-only checkpoint')
args = parser.parse_args()

processor = WhisperProcessor.from_pretrained(args.export)
extractor, tokenizer = processor.feature_extractor, processor.tokenizer
if args.language:
    tokenizer.set_prefix_tokens(language=args.language, task="transcribe")

samples, rate = soundfile.read(args.audio, dtype="float32", always_2d=True)
samples = soxr.resample(samples.mean(axis=1), rate, extractor.sampling_rate)

model = onnxloop.prepare(args.export)
for start in range(0, len(samples), extractor.n_samples):  # Whisper hears 30 seconds at a time
    piece = samples[start : start + extractor.n_samples]
    features = extractor(piece, sampling_rate=extractor.sampling_rate, return_tensors="np").input_features
    prompt = np.array([tokenizer.prefix_tokens])
    (tokens,) = model(
        {"input_features": features, "decoder_input_ids": prompt, "max_new_tokens": np.array(MOST_TOKENS)}
    )
    print(tokenizer.decode(tokens[0], skip_special_tokens=True).strip())
