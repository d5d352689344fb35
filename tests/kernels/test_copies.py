"""CUDA kernels under the CPU provider, and on cards that cannot run them, under emulation."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import pytest
from emulation import PATHS, Card, emulated
from test_loop_kernels import feeds, recurrence

from onnxloop.kernels.cuda.nvrtc import CAPABILITIES
from onnxloop.kernels.cuda.operands import RESIDENT
from support import assert_close, loop, normal, parse, session


def product(width):
    step = "m = MatMul(h, w) s = Mul(m, row) b = Add(s, bias) next = Sin(b)"
    return recurrence(step, width, w=normal(width, width) / width**0.5, bias=normal(width))


def test_weights_go_up_once_and_all_memory_comes_back(tmp_path):
    result, (feed,) = emulated(model := product(128), tmp_path, nvrtc=False), feeds(128, sizes=[(3, 2)])
    runner, expected = result.session(), session(model).run(None, feed)
    given, returned = (sum(x.nbytes for x in arrays) for arrays in (feed.values(), expected))
    first, second = (result.counted(lambda: assert_close(runner.run(None, feed), expected)) for _ in range(2))
    assert first.uploaded == given + (128 * 128 + 128) * 4
    assert (second.uploaded, second.downloaded, second.allocated) == (given, returned, 0)
    runner = None
    gc.collect()
    assert result.counts().allocated == 0


def neighbours(outputs="float[?,64] y"):
    """What follows the loop is as large as the loop was long, so it is a kernel of its own."""
    return loop(
        f"(int64 n, float left, float[64] h0) => ({outputs})",
        ["float[64] h = h0 -> next -> last", "float k = left -> less -> end", "float[64] next -> rows"],
        "next = Cos(h) less = Sub(k, one) on = Greater(less, none)",
        after="p = Softmax(rows) q = Sin(p) y = Mul(q, rows)",
        start="yes",
        yes=np.True_,
        one=np.float32(1),
        none=np.float32(0),
    )


def counted_down(steps):
    return {"n": np.array(steps), "left": np.array(1000, np.float32), "h0": normal(64, seed=steps)}


def kernels_of(model):
    return [node for node in model.graph.node if node.domain == "onnxloop"]


@pytest.mark.parametrize("outputs", ["float[?,64] y", "float[?,64] y, float[?,64] rows"], ids=["private", "returned"])
def test_a_value_between_kernels_stays_on_the_device(tmp_path, outputs):
    result = emulated(model := neighbours(outputs), tmp_path, nvrtc=False)
    assert len(kernels_of(result.model)) >= 2
    runner, original, rows = result.session(), session(model), 50 * 64 * 4
    for steps in (1, 50, 7, 50):
        assert_close(runner.run(None, counted_down(steps)), original.run(None, counted_down(steps)))
    moved = result.counted(lambda: runner.run(None, counted_down(50)))
    assert (moved.uploaded // rows, moved.downloaded // rows) == ((1, 2) if "rows" in outputs else (0, 1))
    assert moved.allocated == 0

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda steps: runner.run(None, counted_down(steps)), range(1, 25)))
    assert_close(found, [original.run(None, counted_down(steps)) for steps in range(1, 25)])
    for path in PATHS:  # once the provider has a kernel, values pass through the host
        assert_close(result.session(path).run(None, counted_down(9)), original.run(None, counted_down(9)))


def test_a_run_that_fails_between_kernels_leaves_nothing_behind(tmp_path):
    result = emulated(model := neighbours(), tmp_path, nvrtc=False)
    first, *_ = kernels_of(result.model)
    # The index is in range unless there are more than nine rows.
    rows = next(name for name in first.output if RESIDENT in name)
    text = f"""g () => () {{ size = Size("{rows}") nine = Constant<value_ints = {[0] * 577}>()
        late = Gather(nine, size) }}"""
    nodes = list(result.model.graph.node)
    nodes[nodes.index(first) + 1 : nodes.index(first) + 1] = onnx.parser.parse_graph(text).node
    result.model.graph.output.append(onnx.helper.make_tensor_value_info("late", 7, []))
    del result.model.graph.node[:]
    result.model.graph.node.extend(nodes)
    runner = result.session()
    for steps in (10, 9, 10, 10, 8):
        if steps > 9:
            with pytest.raises(Exception, match="out of data bounds"):
                runner.run(None, counted_down(steps))
        else:
            assert_close(runner.run(None, counted_down(steps))[:1], session(model).run(None, counted_down(steps)))
    runner = None
    gc.collect()
    assert result.counts().allocated == 0


SHAPE_AS_DATA = """g (float[B,N,2] x) => (float[B,N,2] y) {
    s = Shape<end=2>(x) f = Cast<to=1>(s) a = Div(x, f) b = Sin(a) y = Softmax(b) }"""


def test_a_kernel_uploads_an_input_that_arrives_on_the_host(tmp_path):
    result, feed = emulated(model := parse(SHAPE_AS_DATA), tmp_path, nvrtc=False), {"x": normal(3, 5, 2)}
    for path, tensors in (("provider", 0), ("copies", feed["x"].nbytes)):
        assert_close((runner := result.session(path)).run(None, feed), session(model).run(None, feed))
        assert result.counted(partial(runner.run, None, feed)).uploaded == tensors + 2 * 8


@pytest.fixture(scope="module")
def on_every_card(tmp_path_factory):
    pytest.importorskip("nvidia.cu13")
    return emulated(product(288), tmp_path_factory.mktemp("cards"), nvrtc=CAPABILITIES, cpu=True)  # a group of blocks


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("card", "obstacle"),
    [
        (Card(7, 5, shared_bytes=64 << 10), ""),
        *((Card(*capability), "") for capability in [(8, 9), (9, 0), (10, 3), (11, 0), (12, 0), (12, 1), (14, 0)]),
        (Card(7, 0), "need a card of compute capability 7.5"),
        (Card(driver=12080), "need driver 580"),
        (Card(processors=1), "too few multiprocessors"),
        (Card(shared_bytes=64), "too little shared memory"),
    ],
)
def test_a_card_runs_the_kernel_or_the_cpu_does(on_every_card, path, card, obstacle, capfd):
    gc.collect()  # the library judges the card when it is loaded
    card.insert(on_every_card.driver)
    runner, (feed,) = on_every_card.session(path, log_level=2), feeds(288, sizes=[(2, 1)])
    expected = session(product(288)).run(None, feed)
    assert bool(on_every_card.counted(lambda: assert_close(runner.run(None, feed), expected)).launches) != bool(
        obstacle
    )
    warnings = [line for line in capfd.readouterr().err.splitlines() if "runs on the CPU" in line]
    assert {obstacle in line for line in warnings} == ({True} if obstacle else set())


def test_the_setting_keeps_kernels_on_the_cpu_or_is_refused(on_every_card):
    Card().insert(on_every_card.driver)
    runner = on_every_card.session("cpu")
    assert not on_every_card.counted(lambda: runner.run(None, feeds(288)[1])).launches
    for value in ("gpu", "cuda" * 9):
        with pytest.raises(Exception, match=r"onnxloop\.device must be cpu or cuda"):
            on_every_card.session(value)
