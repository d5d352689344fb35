"""The protocol of Optimum's exports: what each call of a decoder is fed, and what is kept of its results."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from onnx import helper

from onnxloop.driver.stepping import States, filled_like
from onnxloop.errors import OnnxloopError
from onnxloop.graph.ir import Value, constant
from onnxloop.graph.protos import dims_of
from onnxloop.ops.builder import Builder
from onnxloop_converters.transformers.head import last_position
from onnxloop_converters.transformers.locate import HOW_TO_EXPORT
from onnxloop_converters.transformers.parts import Part
from onnxloop_converters.transformers.rows import length_of, repeat_rows

PAST, PRESENT, CROSS_ATTENTION = "past_key_values", "present", ".encoder."
MASK = "mask"


@dataclass
class Decoder:
    first: Part
    later: Part
    fixed: States = field(default_factory=dict)  # what every later step is fed alike

    def __post_init__(self) -> None:
        self.pasts = [name for name in self.later.inputs if name.startswith(PAST)]
        self.caches = [name for name in self.pasts if CROSS_ATTENTION not in name]
        for part, pasts in ((self.first, self.pasts), (self.later, self.caches)):
            if "input_ids" not in part.inputs or "logits" not in part.outputs or not self.caches:
                raise OnnxloopError(f"{part.path} is not a decoder with a key-value cache: {HOW_TO_EXPORT}")
            if missing := [name for name in map(_present, pasts) if name not in part.outputs]:
                raise OnnxloopError(f"{part.path} lacks the output {missing[0]!r}, which the next step needs")
            if len(dims_of(part.outputs["logits"].type) or "BTV") != 3:
                raise OnnxloopError(f"the logits of {part.path} do not have the axes batch, position and token")

    @cached_property
    def vocabulary(self) -> int:
        proven = self.first.model.graph.outputs[list(self.first.outputs).index("logits")].shape
        for shape in (proven, dims_of(self.first.outputs["logits"].type)):
            if shape and isinstance(shape[-1], int):
                return shape[-1]
        raise OnnxloopError(f"{self.first.path} does not tell how many tokens its logits score")

    def read_prompt(
        self, build: Builder, prompt: Value, mask: Value, encoded: States, beams: int
    ) -> tuple[Value, States]:
        """The logits that follow the prompt, and the states. Both have `beams` rows for each of the prompt's."""
        counts = build.op("CumSum", mask, constant(1))
        positions = build.op("Where", build.cast(mask, bool), build.op("Sub", counts, constant(1)), constant(1))
        slots = build.op("Range", constant(0), length_of(build, prompt), constant(1))
        empty = {name: self._empty_cache(build, name, prompt) for name in self.pasts if name in self.first.inputs}
        results = self.first.call(build, _feed(prompt, mask, positions, slots, cached=False) | encoded | empty)
        kept = {name: results[_present(name)] for name in self.pasts} | encoded | {MASK: mask}
        self.fixed = {name: repeat_rows(build, x, beams, self._rank(name)) for name, x in kept.items()}
        self._seen, self._slots = build.reduce("ReduceSum", self.fixed[MASK], [1], keepdims=1), length_of(build, prompt)
        states = {name: self.fixed.pop(name) for name in (MASK, *self.caches)}
        return repeat_rows(build, last_position(build, results["logits"]), beams, 2), states

    def read_token(self, build: Builder, index: Value, token: Value, states: States) -> tuple[Value, States]:
        """The same after the new token number `index`."""
        mask = build.concat([states[MASK], filled_like(build, token, constant(1))], 1)
        positions, slots = build.op("Add", self._seen, index), build.unsqueeze(build.op("Add", self._slots, index), [0])
        results = self.later.call(build, _feed(token, mask, positions, slots, cached=True) | self.fixed | states)
        caches = {name: results[_present(name)] for name in self.caches}
        return last_position(build, results["logits"]), caches | {MASK: mask}

    def _rank(self, name: str) -> int:
        declared = (self.first.inputs | self.later.inputs).get(name)
        return len(dims_of(declared.type) or ()) if declared else 2

    def _empty_cache(self, build: Builder, name: str, prompt: Value) -> Value:
        kind = self.first.inputs[name].type
        rows, *dims = dims_of(kind) or [None]
        batch = (dims_of(self.first.inputs["input_ids"].type) or [None])[0]
        if rows != batch or sum(not isinstance(dim, int) for dim in dims) != 1:
            raise OnnxloopError(
                f"the cache {name!r} of {self.first.path} has the shape {[rows, *dims]}, and only the batch and the"
                " length may be free: export the model again with a recent Optimum"
            )
        shape = (prompt.shape[0], *(dim if isinstance(dim, int) else 0 for dim in dims))
        return build.full(shape, 0, np.dtype(helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)))


def encode(build: Builder, encoder: Part, inputs: States) -> States:
    """What a decoder may read of the encoder's work."""
    results = encoder.call(build, inputs)
    encoded = {"encoder_hidden_states": next(iter(results.values()))}
    if mask := results.get("encoder_attention_mask") or inputs.get("attention_mask"):
        encoded["encoder_attention_mask"] = mask
    return encoded


def _feed(tokens: Value, mask: Value, positions: Value, slots: Value, cached: bool) -> States:
    return {
        "input_ids": tokens,
        "attention_mask": mask,
        "decoder_attention_mask": mask,
        "position_ids": positions,
        "cache_position": slots,
        "use_cache_branch": constant([cached], bool),
    }


def _present(past: str) -> str:
    return PRESENT + past.removeprefix(PAST)
