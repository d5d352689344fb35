"""Answer a prompt with a chat model, in one call of one model.

    pip install transformers jinja2
    optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct smollm/
    python examples/answer.py smollm/ "What is the capital of France?"

transformers only turns text into tokens and back, and needs no PyTorch for that.
"""

import argparse

import numpy as np
from transformers import AutoTokenizer

import onnxloop

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("export")
parser.add_argument("prompt")
parser.add_argument("--max-new-tokens", type=int, default=128)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.export)
chat = [{"role": "user", "content": args.prompt}]
prompt = np.array([tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]])
feed = {"input_ids": prompt, "attention_mask": np.ones_like(prompt), "max_new_tokens": np.array(args.max_new_tokens)}

model = onnxloop.prepare(args.export)
if "uniform" in model.inputs:  # the checkpoint's settings ask for sampling
    feed["uniform"] = np.random.default_rng().random((1, args.max_new_tokens), np.float32)
(tokens,) = model(feed)
print(tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True))
