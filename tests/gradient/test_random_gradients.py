"""Gradients of random float64 loop programs match central differences, also after `optimize` and `compile`.

ONNXLOOP_EXAMPLES=1000 tries more of them.
"""

import onnx
from gradient_support import as_declared, checked, compiled_session, seeds_for
from hypothesis import given
from hypothesis import strategies as st

from random_programs import SIZES, programs
from random_values import DOUBLE
from support import assert_close, operators, optimized, session
from test_random_programs import EXAMPLES, examples

MOST_NODES = 120  # the gradient has several times as many
DOUBLE_PROGRAMS = programs([DOUBLE], hard=False).filter(lambda program: operators(program.model).total() <= MOST_NODES)


def valid_feeds(program):
    original = session(program.model)
    for sizes in SIZES:
        if 0 in sizes.values() and operators(program.model)["Scan"]:
            continue  # scanning an empty tensor can crash ONNX Runtime
        feed = program.feed(sizes)
        try:
            outputs = original.run(None, feed)
        except Exception:
            continue
        yield feed, seeds_for(program.model, outputs)


def gradient_of(program, checkpoint):
    tensors = [(value.name, value.dtype) for value in program.inputs]
    weights = [tensor for tensor in program.model.graph.initializer if tensor.dims]
    tensors += [(t.name, t.data_type) for t in weights if onnx.numpy_helper.to_array(t).all()]  # zeros sit on kinks
    pairs = list(valid_feeds(program))
    wrt = [name for name, dtype in tensors if dtype == DOUBLE]
    result = checked(program.model, [feed for feed, _ in pairs], wrt, checkpoint=checkpoint)
    return result, [feed | as_declared(seeds, result, feed) for feed, seeds in pairs]


@examples(EXAMPLES // 5)
@given(program=DOUBLE_PROGRAMS, checkpoint=st.booleans())
def test_optimized_gradients(program, checkpoint):
    optimized(*gradient_of(program, checkpoint))


@examples(EXAMPLES // 50)
@given(program=DOUBLE_PROGRAMS, checkpoint=st.booleans())
def test_compiled_gradients(tmp_path_factory, program, checkpoint):
    model, feeds = gradient_of(program, checkpoint)
    before, after = session(model), compiled_session(model, tmp_path_factory.mktemp("gradient"))
    for feed in feeds:
        assert_close(after.run(None, feed), before.run(None, feed))
