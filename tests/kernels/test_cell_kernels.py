"""The LSTM, GRU and RNN operators as kernels."""

import numpy as np
import pytest
from kernel_support import NO_REWRITES, compiled, programs_of, sessions

from support import normal, parse

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def cell(op, attributes="", units=14, operands="W, R, B, , h"):
    directions, width = 1 + ("bidirectional" in attributes), GATES[op] * units
    results = "y, last" + ", memory" * (op == "LSTM")
    outputs = f"float[T,{directions},N,{units}] y, " + ", ".join(
        f"float[D,N,H] {name}" for name in results.split(", ")[1:]
    )
    shapes = {"W": (width, 5), "R": (width, units), "B": (2 * width,), "P": (3 * units,)}
    model = parse(
        f"""g (float[T,N,5] x, int32[N] lengths, float[{directions},N,{units}] h) => ({outputs}) {{
            {results} = {op}<hidden_size={units}{attributes}>(x, {operands}) }}""",
        **{name: normal(directions, *shape) / shape[-1] ** 0.5 for name, shape in shapes.items()},
    )

    def feed(steps, rows):
        lengths = np.array([steps, 0, 1, steps // 2, steps] * rows, np.int32)[:rows]
        return {"x": normal(steps, rows, 5), "lengths": lengths, "h": normal(directions, rows, units)}

    return model, feed


@pytest.mark.parametrize(
    ("op", "attributes", "units", "operands"),
    [
        ("LSTM", "", 100, "W, R"),
        ("LSTM", ', direction="bidirectional"', 14, "W, R, B, lengths, h, h, P"),
        ("LSTM", ', activations=["HardSigmoid", "Tanh", "Softsign"], activation_alpha=[0.3]', 16, "W, R, B, , h"),
        ("GRU", ', direction="reverse"', 14, "W, R, B, lengths, h"),
        ("GRU", ', direction="bidirectional", linear_before_reset=1', 32, "W, R, B, , h"),
        ("GRU", "", 3, "W, R"),
        ("RNN", ', direction="reverse", activations=["Relu"]', 14, "W, R, B, , h"),
    ],
)
def test_matches_the_operator(tmp_path, op, attributes, units, operands):
    model, feed = cell(op, attributes, units, operands)
    feeds = [feed(*size) for size in [(1, 1), (7, 2), (30, 5), (4, 2)]]
    feeds[-1]["x"][1, 0, 0] = np.nan
    compiled(model, feeds, tmp_path, skip=NO_REWRITES)


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_zero_steps_give_zeros(tmp_path, op):
    """ONNX Runtime is no reference here: its GRU aborts, and its LSTM leaves the memory unset."""
    model, feed = cell(op)
    _, runners = sessions(model, tmp_path, skip=NO_REWRITES)
    del runners["function"]
    for runner in runners.values():
        stacked, *states = runner.run(None, feed(0, 2))
        assert stacked.shape == (0, 1, 2, 14)
        assert all(state.shape == (1, 2, 14) and not state.any() for state in states)


def test_a_variant_that_kernels_lack_stays_and_says_why():
    programs, journal = programs_of(cell("LSTM", ", clip=1.0")[0])
    assert not programs
    assert any("clip" in entry.detail and not entry.done for entry in journal.entries)
