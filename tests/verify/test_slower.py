"""A result that is measured slower loses the rewrite at fault. The clock here is made up."""

import itertools

import onnx
import pytest

import onnxloop
from onnxloop.graph.protos import nested_nodes
from onnxloop.verify.runner import Runner
from outer_support import install_passes, parse, running_sum


def signs(word):
    def edit(model):
        model.doc_string += f" {word}"

    return edit


def install(monkeypatch, milliseconds, *names):
    """Passes that only sign the model, and a clock that goes by who has signed."""
    install_passes(monkeypatch, **{name: signs(name) for name in names})

    def race(runner, programs, feed, seconds, timeout, runs):
        signed = [onnx.load(program.path).doc_string.split() for program in programs]
        return [min(milliseconds(done) for _ in range(runs)) for done in signed]

    monkeypatch.setattr(Runner, "race", race)


def left_out(result):
    return [fault.rewrite for fault in result.left_out]


def test_the_slow_rewrite_is_left_out_and_skip_gives_the_same_bytes(monkeypatch):
    install(monkeypatch, lambda done: 4 if "slow" in done else 1, "first", "slow", "last")
    result = onnxloop.optimize(running_sum())
    assert (left_out(result), result.check.status, result.timing.speedup) == (["slow"], "passed", 1)
    assert "0.25x the speed" in result.left_out[0].reason
    again = onnxloop.optimize(running_sum(), skip=left_out(result), check=False)
    assert again.model.SerializeToString() == result.model.SerializeToString()


def test_a_rewrite_that_is_only_slow_halfway_stays(monkeypatch):
    def milliseconds(done):
        return 1 + 3 * ("slow" in done) + 3 * ("prepares" in done and "completes" not in done)

    install(monkeypatch, milliseconds, "prepares", "completes", "slow")
    assert left_out(onnxloop.optimize(running_sum())) == ["slow"]


@pytest.mark.parametrize(
    ("before", "after"),
    [(1, [1.24]), (0.005, [0.02]), (1, [9] * 6 + [1])],
    ids=["a little", "microseconds", "not every time"],
)
def test_noise_drops_nothing(monkeypatch, before, after):
    times = itertools.cycle(after)
    install(monkeypatch, lambda done: next(times) if done else before, "good")
    assert not onnxloop.optimize(running_sum()).left_out


def test_one_slow_run_of_the_original_hides_nothing(monkeypatch):
    times = itertools.cycle([9, 1, 1])
    install(monkeypatch, lambda done: 2 if done else next(times), "slow")
    assert left_out(onnxloop.optimize(running_sum())) == ["slow"]


def test_kernels_are_suspected_first(monkeypatch):
    monkeypatch.setattr(Runner, "race", lambda _, programs, *__: [9 if p.library else 1 for p in programs])
    stages = []
    assert left_out(onnxloop.compile(running_sum(), progress=stages.append)) == ["kernels"]
    assert max(stage for stage in stages if "at fault" in stage).endswith("build 4")


def test_slow_kernels_are_left_out(monkeypatch):
    monkeypatch.setattr(Runner, "race", lambda _, programs, *__: [9 if p.library else 1 for p in programs])
    result = onnxloop.compile(running_sum())
    assert (left_out(result), result.library) == (["kernels"], None)
    assert result.model == onnxloop.compile(running_sum(), skip=["kernels"], check=False).model


def test_one_slow_kernel_does_not_cost_the_others(monkeypatch):
    def loop(name, operator):
        return f"""{name} = Loop(n, yes, x) <body = b (int64 i, bool c, float[4] s) => (bool co, float[4] so) {{
            co = Identity(c) so = {operator}(s) }}>"""

    def in_kernels(model):
        return {node.op_type for function in model.functions for node in nested_nodes(function.node)}

    def race(runner, programs, *_):
        return [9 if "Sin" in in_kernels(onnx.load(program.path)) else 1 for program in programs]

    first, second = loop("y", "Tanh"), loop("z", "Sin").replace("(n, yes, x)", "(m, yes, w)")
    model = parse(f"""g (int64 n, int64 m, float[4] x) => (float[4] z) <bool yes = {{1}}> {{
        {first} w = Hardmax(y) {second} }}""")
    monkeypatch.setattr(Runner, "race", race)
    result = onnxloop.compile(model)
    assert left_out(result) == ["kernels:2"] and in_kernels(result.model) & {"Sin", "Tanh"} == {"Tanh"}
    again = onnxloop.compile(model, skip=left_out(result), check=False)
    assert (again.model, again.library) == (result.model, result.library)


def test_a_result_that_is_slower_without_any_rewrite_is_the_original(monkeypatch):
    original = running_sum()
    monkeypatch.setattr(Runner, "race", lambda _, ps, *__: [1 if onnx.load(p.path) == original else 9 for p in ps])
    result = onnxloop.optimize(original)
    assert (result.model, result.status, result.check.status, result.left_out) == (original, "ok", "passed", [])
    assert "the model is unchanged" in result.check.notes[0]


def test_first_runs_that_pack_weights_drop_nothing(monkeypatch):
    """Even where each race has to open its sessions anew, as for a large model."""
    monkeypatch.setattr(Runner, "race", lambda _, ps, *rest: [9 if p.library and rest[-1] < 3 else 1 for p in ps])
    result = onnxloop.compile(running_sum())
    assert (left_out(result), result.timing.speedup) == ([], 1)
