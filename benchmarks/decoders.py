"""Time greedy generation with decoders that Optimum exported: a Python loop over the export, against one model."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from measure import COMPILE, OPTIMIZE, ORIGINAL, Run, contest, our_table, runs_of, use_one_core

import onnxloop
from onnxloop.runtime.session import Feed, Program, open_session

PROMPT, NEW_TOKENS = 48, 64
# Nothing ends a row or bans a token, so that every run takes the same steps.
PLAIN = dict.fromkeys(["eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"])


def python_loop(folder: Path) -> tuple[Run, Feed]:
    """A run of the export's own files, and the same prompt as the inputs of our model."""
    random, ones = np.random.default_rng(0), np.ones((1, PROMPT), np.int64)
    prompt = {"input_ids": random.integers(100, 2000, ones.shape), "attention_mask": ones}
    encoder = open_session(Program(path)) if (path := folder / "encoder_model.onnx").exists() else None
    decoder = open_session(Program(folder / ("decoder_model_merged.onnx" if encoder else "model.onnx")))
    shapes = {value.name: value.shape for value in decoder.get_inputs()}
    caches = [value.name.replace("present", "past_key_values") for value in decoder.get_outputs()[1:]]
    if encoder and (audio := encoder.get_inputs()[0]).name == "input_features":
        prompt = {audio.name: random.standard_normal((1, *audio.shape[1:]), np.float32)}
    start = np.zeros((1, 1), np.int64) if encoder else prompt["input_ids"]

    def generate() -> list[np.ndarray]:
        state = {name: np.zeros((1, shapes[name][1], 0, shapes[name][3]), np.float32) for name in caches}
        if encoder:
            state |= {"encoder_hidden_states": encoder.run(None, prompt)[0], "encoder_attention_mask": ones}
        sequence = fresh = start
        for step in range(NEW_TOKENS):
            positions = np.arange(sequence.size - fresh.size, sequence.size)[None]
            state |= {"input_ids": fresh, "position_ids": positions, "attention_mask": np.ones_like(sequence)}
            state["use_cache_branch"] = np.array([step > 0])
            logits, *grown = decoder.run(None, {name: state[name] for name in shapes})
            state |= {name: x for name, x in zip(caches, grown, strict=True) if not (step and ".encoder." in name)}
            fresh = logits[:, -1:].argmax(-1)
            sequence = np.concatenate([sequence, fresh], 1)
        return [sequence]

    return generate, prompt | {"max_new_tokens": np.array(NEW_TOKENS)} | (
        {"decoder_input_ids": start} if encoder else {}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    folders, outcomes = parser.parse_args().folders, {}
    use_one_core()
    for folder in folders:
        with tempfile.TemporaryDirectory() as scratch:
            programs = {}
            for name, verb in ((OPTIMIZE, onnxloop.optimize), (COMPILE, onnxloop.compile)):
                result = verb(folder, output := Path(scratch) / f"{name}.onnx", set=PLAIN, check=False)
                programs[name] = Program(output, result.library_path)
            original, feed = python_loop(folder)
            runs = {ORIGINAL: original} | runs_of(programs, feed)
            for run in runs.values():  # the first run packs the weights
                run()
            outcomes[str(folder)] = contest(runs)
    print(our_table(outcomes))


if __name__ == "__main__":
    main()
