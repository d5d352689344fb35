"""The ops that quantization-aware training leaves in a model. They round floats to a grid and give floats again."""

from onnxloop.graph.ir import Value
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import UnknownError
from onnxloop_converters.paddle.operators.elementwise import round_away
from onnxloop_converters.paddle.operators.signature import number, op
from onnxloop_converters.toolkit.formulas import Term
from onnxloop_converters.toolkit.tensors import rank_of, reduce


def _on_grid(build: Builder, x: Value, limit: Value, bits: int, round_type: int) -> Value:
    """Round type 0 sends ties to the even level and has one more level below zero; type 1 sends them away from zero."""
    top, scale = 2 ** (bits - 1) - 1, Term(build, limit)
    levels = Term(build, x) * (top / scale("Max", 1e-30))
    rounded = round_away(levels("Clip", -top, top)) if round_type else levels("Round")("Clip", -top - 1, top)
    return (rounded * scale / top).value


@op("fake_quantize_dequantize_moving_average_abs_max/", "X InScale InAccum InState")
def _by_learned_range(
    build: Builder, x: Value, limit: Value, *_: Value, bit_length: int = 8, round_type: int = 1, is_test: bool = False
) -> Value:
    if not is_test:
        raise UnknownError("it is still learning its range: export the model after eval()")
    return _on_grid(build, x, number(build, limit, x.dtype), bit_length, round_type)


@op("fake_quantize_dequantize_abs_max/")
def _by_own_range(build: Builder, x: Value, *, bit_length: int = 8, round_type: int = 1) -> Value:
    return _by_channel_ranges(build, x, bit_length=bit_length, round_type=round_type, quant_axis=None)


@op("fake_channel_wise_quantize_dequantize_abs_max/")
def _by_channel_ranges(
    build: Builder, x: Value, *, bit_length: int = 8, round_type: int = 1, quant_axis: int | None = 0
) -> Value:
    axes = [axis for axis in range(rank_of(x)) if axis != quant_axis]
    return _on_grid(build, x, reduce(build, "ReduceMax", build.op("Abs", x), axes, True), bit_length, round_type)


@op("moving_average_abs_max_scale/", "X InAccum InState")
def _observed(build: Builder, x: Value, *_: Value) -> Value:
    return x
