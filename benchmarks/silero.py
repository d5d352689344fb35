"""Time Silero VAD on 30 s of audio: called frame by frame from Python, against wrapped and then rewritten."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from measure import ORIGINAL, contest, our_programs, our_table, runs_of, use_one_core

import onnxloop
from onnxloop.runtime.session import Program, open_session

RATE, HOP, CONTEXT, SECONDS = 16000, 512, 64, 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="silero_vad.onnx")
    model = parser.parse_args().model
    use_one_core()
    audio = 0.1 * np.random.default_rng(0).standard_normal(CONTEXT + RATE * SECONDS, np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(audio, CONTEXT + HOP)[::HOP, None].copy()
    initial, rate = np.zeros((2, 1, 128), np.float32), np.array(RATE)
    step = open_session(Program(model))

    def frame_by_frame() -> list[np.ndarray]:
        state, speech = initial, []
        for frame in frames:
            probability, state = step.run(None, {"input": frame, "state": state, "sr": rate})
            speech.append(probability)
        return [np.stack(speech), state]

    with tempfile.TemporaryDirectory() as name:
        wrapped = Path(name) / "wrapped.onnx"
        shape = {"input": ["B", CONTEXT + HOP], "state": [2, "B", 128]}
        onnxloop.wrap(model, wrapped, slice="input", state={"state": "stateN"}, set={"sr": RATE}, shape=shape)
        runs = runs_of(our_programs(wrapped, Path(name)), {"input": frames, "state": initial})
        print(our_table({f"{len(frames)} frames": contest(runs | {ORIGINAL: frame_by_frame})}))


if __name__ == "__main__":
    main()
