"""Searches that follow one sequence for each prompt: they take the best token, or draw one."""

from dataclasses import dataclass

import numpy as np

from onnxloop.driver.stepping import States, Step, best_token, end_rows, not_all
from onnxloop.graph.ir import Value, constant
from onnxloop.ops.builder import Builder
from onnxloop_converters.transformers.rows import columns
from onnxloop_converters.transformers.scores import Rules, real
from onnxloop_converters.transformers.settings import Generation

TOKEN, SEQUENCES, ENDED = "token", "sequences", "ended"


@dataclass
class Search:
    """Greedy search. Its states have a row for each sequence, and `TOKEN` is what the decoder reads next."""

    rules: Rules

    def start(self, build: Builder, prompt: Value) -> States:
        return {SEQUENCES: prompt, ENDED: build.expand(constant(False, bool), (prompt.shape[0], 1))}

    def advance(self, build: Builder, states: States, logits: Value, made: Value) -> tuple[Step, Value | None]:
        """Add a token to the `made` new ones. Also gives the row that each row now continues, if not itself."""
        settings = self.rules.settings
        token, ended = self.choose(build, logits, states[SEQUENCES], made), states[ENDED]
        proceed: Value = constant(True, bool)
        if settings.eos_token_id:
            token, ended = end_rows(build, token, ended, settings.eos_token_id, settings.pad)
            proceed = not_all(build, ended)
        return Step({TOKEN: token, SEQUENCES: build.concat([states[SEQUENCES], token], 1), ENDED: ended}, proceed), None

    def choose(self, build: Builder, logits: Value, sequences: Value, made: Value) -> Value:
        return self.rules.apply(build, logits, sequences, made, lambda scores: best_token(build, scores, 1))

    def result(self, build: Builder, states: States) -> Value:
        return states[SEQUENCES]


@dataclass
class Sampling(Search):
    """Takes the first token at which the cumulative probability exceeds this step's number."""

    uniform: Value

    def choose(self, build: Builder, logits: Value, sequences: Value, made: Value) -> Value:
        scores = self.rules.apply(build, logits, sequences, made)
        weights = token_weights(build, scores, self.rules.settings, self.rules.vocabulary)
        sums = build.op("CumSum", build.cast(weights, np.float64), constant(1))  # float32 would lose the rare tokens
        total = build.op("Gather", sums, constant([-1]), axis=1)
        mark = build.op("Mul", build.cast(build.op("Relu", self._number(build, made)), np.float64), total)
        # The second test keeps a number of 1 or more from passing the last token that is allowed.
        passed = build.op("And", build.op("Not", build.op("Greater", sums, mark)), build.op("Less", sums, total))
        return build.reduce("ReduceSum", build.cast(passed, np.int64), [1], keepdims=1)

    def _number(self, build: Builder, made: Value) -> Value:
        numbers = self.uniform
        if made.item == 0:  # this token is chosen even if none is asked for, and there is then no number
            spare = build.cast(build.op("Less", self.rules.max_new_tokens, constant(1)), np.int64)
            numbers = build.op("Pad", numbers, build.op("Mul", spare, constant([0, 0, 0, 1])))
        return build.op("Gather", numbers, build.unsqueeze(made, [0]), axis=1)


def token_weights(build: Builder, scores: Value, settings: Generation, vocabulary: int) -> Value:
    """In proportion to the probabilities that temperature, top-k and top-p leave."""
    if settings.temperature != 1:
        scores = build.op("Div", scores, real(settings.temperature))
    count = min(settings.top_k or vocabulary, vocabulary)
    if count < vocabulary:
        least = build.op("Gather", build.node("TopK", [scores, constant([count])], 2)[0], constant([-1]), axis=1)
        scores = build.op("Where", build.op("Less", scores, least), real(-np.inf), scores)
    weights = build.op("Softmax", scores, axis=1)
    if settings.top_p < 1:
        ranked = build.node("TopK", [weights, constant([count])], 2)[0]
        above = build.op("CumSum", build.cast(ranked, np.float64), constant(1), exclusive=1)
        needed = build.op("Less", above, constant(settings.top_p, np.float64))
        least = build.reduce("ReduceMin", build.op("Where", needed, ranked, columns(build, ranked, 0, 1)), [1], 1)
        weights = build.op("Where", build.op("Less", weights, least), real(0), weights)
    return weights
