"""A sample of what `standard_nodes.py` runs in full, and the cases that once found a fault."""

import random

from standard_nodes import standard_cases, try_cases

ONCE_WRONG = (
    "affine_grid_3d_expanded",
    "logsoftmax_empty_input_expanded",
    "range_float_type_positive_delta",
    "scan_sum",
    "scatternd_mean",
)


def test_no_result_changes():
    cases = standard_cases()
    chosen = [case for case in cases if case.name.removeprefix("test_") in ONCE_WRONG]
    trial = try_cases(chosen + random.Random(0).sample([case for case in cases if len(case.model.graph.node) < 9], 32))
    assert not trial.faults
    assert trial.counts["cases"] > 40 and trial.counts["with kernels"] > 10
