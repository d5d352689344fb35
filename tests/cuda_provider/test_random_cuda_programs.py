"""Random loop programs give the same results after `optimize --device cuda`, on the CPU provider."""

from hypothesis import given

import onnxloop
from onnxloop.verify.runner import Runner
from random_programs import programs
from test_random_programs import EXAMPLES, assert_same_results, examples


def test_optimize_for_cuda(tmp_path_factory):
    @examples(EXAMPLES // 2)
    @given(program=programs())
    def each(program):
        assert_same_results(runner, tmp_path_factory.mktemp("cuda"), program, onnxloop.optimize, device="cuda")

    with Runner() as runner:
        each()
