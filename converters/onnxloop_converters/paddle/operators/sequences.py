"""Recurrent layers and cells, and the ops that decode sequences."""

from collections.abc import Sequence

import numpy as np

from onnxloop.graph.ir import ABSENT, Constant, Value, constant
from onnxloop.graph.symbolic import at_most, floordiv
from onnxloop.ops.builder import Builder
from onnxloop.ops.table import UnknownError
from onnxloop_converters.paddle.operators.signature import DType, Positions, dtype_of, op
from onnxloop_converters.toolkit import tensors
from onnxloop_converters.toolkit.beams import gather_tree
from onnxloop_converters.toolkit.control import scan
from onnxloop_converters.toolkit.formulas import Term
from onnxloop_converters.toolkit.tensors import as_int64, dim_of, iota, rank_of, reduce, shape_of, strided_slice

# ONNX's operator, where each of its gates is in Paddle's order, and its activation if it has only one.
_MODES = {
    "LSTM": ("LSTM", [0, 3, 1, 2], None),
    "GRU": ("GRU", [1, 0, 2], None),
    "RNN_TANH": ("RNN", [0], "Tanh"),
    "RNN_RELU": ("RNN", [0], "Relu"),
}


@op("rnn", "Input PreState* WeightList* SequenceLength", "Out DropoutState State*")
def _rnn(
    build: Builder,
    x: Value,
    initials: list[Value],
    weights: list[Value],
    lengths: Value | None,
    *,
    mode: str,
    hidden_size: int,
    num_layers: int = 1,
    is_bidirec: bool = False,
    is_test: bool = False,
    dropout_prob: float = 0,
) -> tuple[Value, None, list[Value]]:
    if dropout_prob and not is_test and num_layers > 1:
        raise UnknownError("it drops out between its layers: export the model after eval()")
    (kind, gates, activation), ways = _MODES[mode], 1 + is_bidirec
    if len(weights) != 4 * ways * num_layers:
        raise UnknownError(f"it has {len(weights)} weights and biases for {num_layers} layers")
    attrs: dict[str, object] = {"hidden_size": hidden_size, "direction": "bidirectional" if is_bidirec else "forward"}
    attrs |= {"activations": [activation] * ways} if activation else {"linear_before_reset": 1} if kind == "GRU" else {}
    counts = build.cast(lengths, np.int32) if lengths else ABSENT
    shape = (*shape_of(x)[:2], ways * hidden_size)

    def run(inside: Builder) -> list[Value]:
        y, finals = x, []
        for first in range(0, ways * num_layers, ways):
            matrices, biases = (weights[start + 2 * first :][: 2 * ways] for start in (0, len(weights) // 2))
            parameters = [_packed(inside, parts, gates, ways) for parts in (matrices[::2], matrices[1::2], biases)]
            states = [state if num_layers == 1 else inside.slice(state, 0, first, first + ways) for state in initials]
            y, *last = inside.node(kind, [y, *parameters, counts, *states], 1 + len(states), **attrs)
            y = inside.reshape(inside.transpose(y, [0, 2, 1, 3]) if is_bidirec else y, shape)
            if lengths:  # ONNX Runtime gives zeros for an empty sequence
                ran = inside.unsqueeze(inside.op("Greater", counts, tensors.like(counts, 0)), [1])
                last = [inside.op("Where", ran, *pair) for pair in zip(last, states, strict=True)]
            finals.append(last)
        joined = (inside.concat(layers, 0) for layers in zip(*finals, strict=True))
        return [y, *(tensors.with_shape(inside, z, state.shape) for z, state in zip(joined, initials, strict=True))]

    if at_most(1, rows := shape[0] * shape[1]):
        y, *finals = run(build)
    else:  # on an empty input, ONNX Runtime's operators abort the process
        some = build.op("Greater", build.size(rows), constant(0))
        y, *finals = build.choose(some, run, lambda inside: [inside.full(shape, 0, x.dtype), *initials])
    return y, None, finals


def _packed(build: Builder, parts: Sequence[Value], gates: list[int], ways: int) -> Value:
    """The parts one after the other, each with its gates in ONNX's order, and with one row for each direction."""
    size = parts[0].shape[0]
    order = np.arange(size * len(parts)).reshape(len(parts), len(gates), -1)[:, gates].reshape(ways, -1)
    if all(part.array is not None for part in parts):
        return Constant(np.concatenate([part.array for part in parts])[order], parts[0].name)
    return build.op("Gather", build.concat(parts, 0), Constant(order))


@op("gru_unit/", "Input HiddenPrev Weight Bias", "Hidden")
def _gru_step(
    build: Builder,
    x: Value,
    h: Value,
    weights: Value,
    bias: Value | None,
    *,
    activation: int = 2,
    gate_activation: int = 1,
    origin_mode: bool = False,
) -> Value:
    """The weights of the two gates and those of the candidate are two matrices, one after the other in memory."""
    size, functions = weights.shape[0], ("Identity", "Sigmoid", "Tanh", "Relu")
    both, third = build.split(build.op("Reshape", weights, constant([-1])), [2 * size * size, size * size], 0)
    for_gates, for_candidate = build.split(build.op("Add", x, bias) if bias else x, [2 * size, size], 1)
    gates = build.op("Add", for_gates, build.op("MatMul", h, build.reshape(both, (size, 2 * size))))
    update, reset = build.split(build.op(functions[gate_activation], gates), [size, size], 1)
    mixed = build.op("MatMul", build.op("Mul", reset, h), build.reshape(third, (size, size)))
    candidate = build.op(functions[activation], build.op("Add", for_candidate, mixed))
    start, end = (Term(build, state) for state in ((candidate, h) if origin_mode else (h, candidate)))
    return (start + Term(build, update) * (end - start)).value


@op("lstm_unit/", "X C_prev", "C H")
def _lstm_step(build: Builder, x: Value, cell: Value, *, forget_bias: float = 0) -> tuple[Value, Value]:
    gates = build.node("Split", [x, build.vector([floordiv(shape_of(x)[1], 4)] * 4)], 4, axis=1)
    admit, forget, emit, candidate = (Term(build, gate) for gate in gates)
    state = (forget + forget_bias)("Sigmoid") * Term(build, cell) + admit("Sigmoid") * candidate("Tanh")
    return state.value, (emit("Sigmoid") * state("Tanh")).value


@op("sequence_mask", "X MaxLenTensor|maxlen#", "Y")
def _mask(build: Builder, lengths: Value, limits: Positions, *, dtype: DType) -> Value:
    lengths, limit = as_int64(build, lengths), limits[0]
    if isinstance(limit, int) and limit < 0:
        limit = reduce(build, "ReduceMax", lengths, range(rank_of(lengths)))
    inside = build.op("Less", iota(build, dim_of(build, limit)), build.unsqueeze(lengths, [rank_of(lengths)]))
    return build.cast(inside, dtype_of(dtype))


op("gather_tree", "Ids Parents")(gather_tree)


@op("viterbi_decode", "Input Transition Length", "Scores Path")
def _viterbi(
    build: Builder, emissions: Value, transitions: Value, lengths: Value, *, include_bos_eos_tag: bool = True
) -> tuple[Value, Value]:
    """With the two special tags, the last row of the transitions starts a path and the one before it ends it."""
    batch, _, tags = shape_of(emissions)
    lengths = tensors.with_shape(build, as_int64(build, lengths), (batch,))
    longest = dim_of(build, reduce(build, "ReduceMax", lengths, [0]))
    rows = build.rows(emissions, 1, 1, 1, longest - 1)
    running = build.op("Less", build.unsqueeze(build.range(1, 1, longest - 1), [1, 2]), build.unsqueeze(lengths, [1]))

    def with_row(scores: Value, row: int) -> Value:
        return build.op("Add", scores, strided_slice(build, transitions, [row])) if include_bos_eos_tag else scores

    def forward(inside: Builder, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        (scores,), (emitted, going) = states, given
        paths = inside.op("Add", inside.unsqueeze(scores, [2]), transitions)
        best = inside.op("Add", reduce(inside, "ReduceMax", paths, [1]), emitted)
        following = tensors.with_shape(inside, inside.op("Where", going, best, scores), (batch, tags))
        return [following], [inside.op("ArgMax", paths, axis=1, keepdims=0)]

    def backward(inside: Builder, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        (tag,), (origins, going) = states, given
        earlier = inside.op("Where", going, inside.op("GatherElements", origins, tag, axis=1), tag)
        return [earlier], [inside.op("Where", going, tag, constant(0))]

    (scores,), (origins,) = scan(
        build, [with_row(strided_slice(build, emissions, [slice(None), 0]), -1)], [rows, running], forward
    )
    scores = with_row(scores, -2)
    (first,), (later,) = scan(build, [build.op("ArgMax", scores, axis=1)], [origins, running], backward, reverse=True)
    path = build.concat([first, build.transpose(build.squeeze(later, [2]), [1, 0])], 1)
    return reduce(build, "ReduceMax", scores, [1]), path
