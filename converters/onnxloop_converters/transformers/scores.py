"""What the settings do to the scores of the next token, before a search chooses among them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxloop.errors import OnnxloopError
from onnxloop.graph.ir import Constant, Value, constant
from onnxloop.ops.builder import Builder
from onnxloop_converters.transformers.rows import columns, length_of
from onnxloop_converters.transformers.settings import Generation


def real(number: float) -> Value:
    return constant(number, np.float32)


@dataclass(frozen=True)
class Rules:
    settings: Generation
    vocabulary: int
    prompt_length: Value
    max_new_tokens: Value

    def is_last(self, build: Builder, made: Value) -> Value:
        return build.op("Equal", build.op("Add", made, constant(1)), self.max_new_tokens)

    def apply(
        self, build: Builder, scores: Value, sequences: Value, made: Value, then: Callable[[Value], Value] = lambda x: x
    ) -> Value:
        """`then` of the scores that follow `sequences`, of which `made` tokens are new.

        Bans are one Add, and a forced token is put in after `then`, so that little stands before an ArgMax.
        """
        settings, add = self.settings, functools.partial(build.op, "Add")
        if settings.repetition_penalty != 1:
            scores = _penalized(build, scores, sequences, real(settings.repetition_penalty))
        suppressed = self._suppressed(build, made)
        if bans := [*suppressed, *self._too_short(build, made), *self._repeated_ngrams(build, sequences)]:
            scores = add(scores, functools.reduce(add, bans))
        result = then(scores)
        for now, tokens in self._forced(build, made):
            only = np.where(np.isin(np.arange(self.vocabulary), tokens), 0, -np.inf)
            result = build.op(
                "Where", now, then(functools.reduce(add, suppressed, constant([only], np.float32))), result
            )
        return result

    def _ban(self, build: Builder, tokens: Sequence[int], when: Value | None = None) -> Value:
        bias = Constant(np.where(np.isin(np.arange(self.vocabulary), tokens), -np.inf, 0).astype(np.float32), "banned")
        return bias if when is None else build.op("Where", when, bias, real(0))

    def _suppressed(self, build: Builder, made: Value) -> list[Value]:
        settings = self.settings
        bans = [self._ban(build, settings.suppress_tokens)] if settings.suppress_tokens else []
        if settings.begin_suppress_tokens and settings.forced_bos_token_id:  # they then apply after the forced token
            begin = build.cast(build.op("Equal", self.prompt_length, constant(1)), np.int64)
            bans.append(self._ban(build, settings.begin_suppress_tokens, build.op("Equal", made, begin)))
        elif settings.begin_suppress_tokens and made.item == 0:
            bans.append(self._ban(build, settings.begin_suppress_tokens))
        return bans

    def _too_short(self, build: Builder, made: Value) -> list[Value]:
        settings = self.settings
        length, least = made, settings.min_new_tokens
        if least is None:
            length, least = build.op("Add", made, self.prompt_length), settings.min_length
        if not (least and settings.eos_token_id):
            return []
        return [self._ban(build, settings.eos_token_id, build.op("Less", length, constant(least)))]

    def _repeated_ngrams(self, build: Builder, sequences: Value) -> list[Value]:
        """Bans each token that has followed the last `size - 1` tokens before."""
        if not (size := self.settings.no_repeat_ngram_size):
            return []
        length = length_of(build, sequences)
        ends = build.op("Range", constant(size - 1), length, constant(1))
        banned = build.op("Gather", sequences, ends, axis=1)
        spare = constant(self.vocabulary)  # a column for what is not banned after all
        for back in range(1, size):
            earlier = build.op("Gather", sequences, build.op("Sub", ends, constant(back)), axis=1)
            latest = build.op("Slice", sequences, constant([-back]), constant([2**63 - 1]), constant([1]))
            banned = build.op("Where", build.op("Equal", earlier, columns(build, latest, 0, 1)), banned, spare)
        rows = build.op("Gather", build.op("Shape", sequences), constant([0]))
        zeros = build.op("Expand", real(0), build.concat([rows, constant([self.vocabulary + 1])], 0))
        marks = build.op("Expand", real(-np.inf), build.op("Shape", banned))
        return [columns(build, build.op("ScatterElements", zeros, banned, marks, axis=1), 0, self.vocabulary)]

    def _forced(self, build: Builder, made: Value) -> list[tuple[Value, Sequence[int]]]:
        """When, and which tokens. The later entry wins."""
        first, last = self.settings.forced_bos_token_id, self.settings.forced_eos_token_id
        for name, tokens in (("forced_bos_token_id", first), ("forced_eos_token_id", last)):
            if max(tokens, default=0) >= self.vocabulary:
                raise OnnxloopError(f"{name} is {max(tokens)}, but the model has only {self.vocabulary} tokens")
        forced: list[tuple[Value, Sequence[int]]] = []
        if first and made.item == 0:
            forced.append((build.op("Equal", self.prompt_length, constant(1)), first))
        if last:
            forced.append((self.is_last(build, made), last))
        return forced


def _penalized(build: Builder, scores: Value, sequences: Value, penalty: Value) -> Value:
    seen = build.op("GatherElements", scores, sequences, axis=1)
    negative = build.op("Less", seen, real(0))
    lowered = build.op("Where", negative, build.op("Mul", seen, penalty), build.op("Div", seen, penalty))
    return build.op("ScatterElements", scores, sequences, lowered, axis=1)
