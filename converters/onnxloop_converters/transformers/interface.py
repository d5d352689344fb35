"""The inputs and the output of a generating model, and what the check may feed it."""

from collections.abc import Sequence
from pathlib import Path

from onnx import TensorProto, ValueInfoProto, helper

from onnxloop.driver.specialize import Pins, Shapes, pinned_array
from onnxloop.graph.protos import dims_of
from onnxloop.verify.hints import Hints
from onnxloop_converters.transformers.parts import Part
from onnxloop_converters.transformers.settings import read_json

BATCH, PROMPT, SOURCE, LIMIT = "batch_size", "prompt_length", "encoder_sequence_length", "max_new_tokens"
# Those four for the check, the typical ones first. It stops early where the model is slow.
_PROBES = ((1, 6, 9, 12), (2, 3, 5, 4), (1, 1, 1, 3), (1, 19, 21, 2), (5, 4, 7, 1), (3, 2, 35, 20), (2, 5, 3, 0))
_MOST_PROBED_TOKENS = 1000  # an encoder may know fewer than the decoder

Dims = Sequence[int | str | None]


class Interface:
    """What `--shape` or `--set` says of one input's axis holds for all axes of that name."""

    def __init__(self, encoder: Part | None, samples: bool, pins: Pins, shapes: Shapes) -> None:
        self._padded = "right" if encoder else "left"
        declared: dict[str, tuple[int, Dims]] = {
            name: (info.type.tensor_type.elem_type, [BATCH, *(dims_of(info.type) or [None])[1:]])
            for name, info in (encoder.inputs.items() if encoder else ())
        }
        for name in ["decoder_input_ids"] if encoder else ["input_ids", "attention_mask"]:
            declared[name] = TensorProto.INT64, [BATCH, PROMPT]
        declared[LIMIT] = TensorProto.INT64, []
        if samples:
            declared["uniform"] = TensorProto.FLOAT, [BATCH, LIMIT]
        pairs = (pair for name, (_, dims) in declared.items() for pair in zip(dims, shapes.get(name, ()), strict=False))
        self._narrowed = {old: new for old, new in pairs if isinstance(old, str) and _is_size(new)}
        if LIMIT in pins:
            self._narrowed[LIMIT] = max(int(pinned_array(pins[LIMIT], self._describe(LIMIT, *declared[LIMIT]))), 0)
        self.inputs = [self._describe(name, *kind) for name, kind in declared.items()]
        self.output = self._describe("sequences", TensorProto.INT64, [BATCH, "total_length"])

    def _describe(self, name: str, element: int, dims: Dims) -> ValueInfoProto:
        narrowed = [self._narrowed.get(dim, dim) if isinstance(dim, str) else dim for dim in dims]
        return helper.make_tensor_value_info(name, element, narrowed)

    def hints(self, vocabulary: int, preprocessor: Path) -> Hints:
        names = [str(self._narrowed.get(name, name)) for name in (BATCH, PROMPT, SOURCE, LIMIT)]
        fixed = _preprocessed_sizes(preprocessor) if preprocessor.is_file() else {}
        tokens = (0, min(vocabulary, _MOST_PROBED_TOKENS))
        return Hints(
            sizes=[dict(zip(names, sizes, strict=True)) | fixed for sizes in _PROBES],
            ranges={"input_ids": tokens, "decoder_input_ids": tokens, "uniform": (0, 1)},
            masks={"attention_mask": self._padded},
        )


def _preprocessed_sizes(preprocessor: Path) -> dict[str, int]:
    """Exports leave the size of an image or a spectrogram free, though the encoder may take only one."""
    stored = read_json(preprocessor)
    size = stored.get("size")
    sizes = size if isinstance(size, dict) else {"height": size, "width": size}
    sizes |= {"feature_size": stored.get("feature_size"), SOURCE: stored.get("nb_max_frames")}
    return {name: size for name, size in sizes.items() if type(size) is int}


def _is_size(dim: int | str) -> bool:
    """The caller refuses the others."""
    return bool(dim) if isinstance(dim, str) else 0 < dim < 2**31
