"""Beam search, with transformers' scores and stopping rules.

Each step ranks more candidates than there are beams. Those that end compete with the finished sequences, and the best
of the others run on. Only the best finished sequence is ever returned, so of the others only the scores are kept.
"""

from dataclasses import dataclass

import numpy as np

from onnxloop.driver.stepping import States, Step, filled_like, is_one_of, not_all
from onnxloop.errors import OnnxloopError
from onnxloop.graph.ir import Value, constant
from onnxloop.ops.builder import Builder
from onnxloop_converters.transformers.rows import columns, length_of, repeat_rows, row_numbers
from onnxloop_converters.transformers.scores import real
from onnxloop_converters.transformers.search import SEQUENCES, TOKEN, Search

OUT_OF_RACE = -1e9  # added to a score
RUNNING = "running_scores"  # [batch, beams]: the sums of log probabilities
FINISHED, TAKEN = "finished_scores", "finished"  # [batch, beams], the best first, and which places are taken
BEST, BEST_LENGTH, SETTLED = "best", "best_length", "settled"  # a row for each prompt


@dataclass
class BeamSearch(Search):
    def __post_init__(self) -> None:
        self.settings, self.beams = self.rules.settings, self.rules.settings.num_beams
        self.candidates = self.beams * max(2, 1 + len(self.settings.eos_token_id))
        if self.beams > self.rules.vocabulary or self.candidates > self.beams * self.rules.vocabulary:
            raise OnnxloopError(f"{self.beams} beams are too many for a model of {self.rules.vocabulary} tokens")

    def start(self, build: Builder, prompt: Value) -> States:
        def rows(row: list[float], dtype: type) -> Value:
            return build.expand(constant([row], dtype), (prompt.shape[0], 1))

        return {
            SEQUENCES: repeat_rows(build, prompt, self.beams, 2),
            RUNNING: rows([0] + [OUT_OF_RACE] * (self.beams - 1), np.float32),  # at first, all beams are the same
            FINISHED: rows([OUT_OF_RACE] * self.beams, np.float32),
            TAKEN: rows([0] * self.beams, bool),
            BEST: prompt,
            BEST_LENGTH: build.op("Add", rows([0], np.int64), self.rules.prompt_length),
            SETTLED: rows([0], bool),
        }

    def advance(self, build: Builder, states: States, logits: Value, made: Value) -> tuple[Step, Value | None]:
        scores, parents, tokens = self._candidates(build, states, logits, made)
        ends = build.op("Or", is_one_of(build, tokens, self.settings.eos_token_id), self.rules.is_last(build, made))
        length = build.op("Add", made, constant(1))
        leading = (columns(build, x, 0, self.beams) for x in (scores, parents, tokens, ends))
        following = self._finish(build, states, length, *leading)

        following[RUNNING], kept = _best(build, _out_if(build, ends, scores), self.beams)
        rows = build.op("Reshape", _take(build, parents, kept), constant([-1]))
        following[TOKEN] = build.op("Reshape", _take(build, tokens, kept), constant([-1, 1]))
        following[SEQUENCES] = build.concat([build.op("Gather", states[SEQUENCES], rows), following[TOKEN]], 1)
        following[SETTLED] = build.op("Or", states[SETTLED], self._cannot_improve(build, following, length))
        proceed = build.op("And", not_all(build, following[SETTLED]), not_all(build, ends))
        if self.settings.early_stopping is True:
            proceed = build.op("And", proceed, not_all(build, following[TAKEN]))
        return Step(following, proceed), rows

    def result(self, build: Builder, states: States) -> Value:
        return columns(build, states[BEST], 0, build.reduce("ReduceMax", states[BEST_LENGTH], [0, 1]))

    def _candidates(self, build: Builder, states: States, logits: Value, made: Value) -> tuple[Value, Value, Value]:
        """For each prompt, the best first: their scores, the rows that they continue, and their new tokens."""
        vocabulary = self.rules.vocabulary
        scores = self.rules.apply(build, build.op("LogSoftmax", logits, axis=1), states[SEQUENCES], made)
        scores = build.op("Add", scores, build.op("Reshape", states[RUNNING], constant([-1, 1])))
        by_prompt = build.op("Reshape", scores, constant([-1, self.beams * vocabulary]))
        scores, places = _best(build, by_prompt, self.candidates)
        beams = build.op("Div", places, constant(vocabulary))
        first_rows = build.unsqueeze(build.op("Mul", row_numbers(build, places), constant(self.beams)), [1])
        return scores, build.op("Add", beams, first_rows), build.op("Mod", places, constant(vocabulary))

    def _finish(
        self, build: Builder, states: States, length: Value, scores: Value, parents: Value, tokens: Value, ends: Value
    ) -> States:
        """Rank the leading candidates that end among the finished sequences."""
        scores = self._normalized(build, scores, length)
        if self.settings.early_stopping is True:
            scores = _out_if(build, _all_in_row(build, states[TAKEN]), scores)
        scores = _out_if(build, build.op("Not", ends), _out_if(build, states[SETTLED], scores))
        finished, order = _best(build, build.concat([states[FINISHED], scores], 1), self.beams)
        winner = columns(build, order, 0, 1)
        is_new = build.op("Greater", winner, constant(self.beams - 1))
        candidate = build.op("Mod", winner, constant(self.beams))
        parent = build.op("Reshape", _take(build, parents, candidate), constant([-1]))
        new = build.concat([build.op("Gather", states[SEQUENCES], parent), _take(build, tokens, candidate)], 1)
        old = build.concat([states[BEST], filled_like(build, winner, constant(self._filler()))], 1)
        return {
            FINISHED: finished,
            TAKEN: _take(build, build.concat([states[TAKEN], ends], 1), order),
            BEST: build.op("Where", is_new, new, old),
            BEST_LENGTH: build.op("Where", is_new, length_of(build, new), states[BEST_LENGTH]),
        }

    def _filler(self) -> int:
        """Here transformers takes a pad token of 0 for none."""
        return self.settings.pad or self.settings.eos_token_id[0] if self.settings.eos_token_id else -1

    def _cannot_improve(self, build: Builder, states: States, length: Value) -> Value:
        """Whether the best running beam is taken to be unable to displace a finished sequence."""
        if self.settings.early_stopping == "never" and self.settings.length_penalty > 0:
            length = self.rules.max_new_tokens
        hope = self._normalized(build, columns(build, states[RUNNING], 0, 1), length)
        worst = columns(build, states[FINISHED], self.beams - 1, self.beams)
        beaten = build.op("Greater", hope, build.op("Where", states[TAKEN], worst, real(OUT_OF_RACE)))
        return _all_in_row(build, build.op("Not", beaten))

    def _normalized(self, build: Builder, scores: Value, length: Value) -> Value:
        divisor = build.op("Pow", build.cast(length, np.float64), constant(self.settings.length_penalty, np.float64))
        return build.op("Div", scores, build.cast(divisor, np.float32))


def _best(build: Builder, scores: Value, count: int) -> list[Value]:
    return build.node("TopK", [scores, constant([count])], 2, axis=1)


def _take(build: Builder, x: Value, places: Value) -> Value:
    return build.op("GatherElements", x, places, axis=1)


def _out_if(build: Builder, flags: Value, scores: Value) -> Value:
    return build.op("Add", scores, build.op("Where", flags, real(OUT_OF_RACE), real(0)))


def _all_in_row(build: Builder, flags: Value) -> Value:
    return build.cast(build.reduce("ReduceMin", build.cast(flags, np.int32), [1], keepdims=1), bool)
