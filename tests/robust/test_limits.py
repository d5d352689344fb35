"""What is past a limit is refused or left alone, and never hangs or exhausts the machine."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxloop
from onnxloop import OnnxloopError
from onnxloop.io import limits
from onnxloop.kernels.build import toolchain
from onnxloop.passes.cleanup import fold
from onnxloop.passes.journal import Journal, Settings
from onnxloop.passes.loops import unroll
from onnxloop.passes.pipeline import rewritten
from onnxloop.passes.versions.file_size import constant_bytes
from onnxloop.record import Summary
from onnxloop.verify import check, probes
from onnxloop.verify.runner import CrashError, Runner
from support import loop, normal, operators, optimized, parse, reasons


def nest(depth):
    """Loops within loops."""
    model = parse("g (int64 n, float[N] x) => (float[N] y) { y = Identity(x) }")
    graph, state, result = model.graph, "x", "y"
    for k in range(depth):
        text = f"b (int64 i{k}, bool c{k}, float[N] s{k}) => (bool d{k}, float[N] t{k}) {{ t{k} = Sin(s{k}) }}"
        body = onnx.parser.parse_graph(text)
        body.node.append(helper.make_node("Identity", [f"c{k}"], [f"d{k}"]))
        graph.node[0].CopyFrom(helper.make_node("Loop", ["n", "", state], [result], body=body))
        graph, state, result = graph.node[0].attribute[0].g, f"s{k}", f"t{k}"
    return model


def calls(depth, copies, last=None):
    """Functions that each call the next one `copies` times."""
    model = parse("g (float x) => (float y) { y = mine.f0(x) }")
    model.opset_import.add(domain="mine", version=1)
    for k in range(depth):
        callee = {"op_type": f"f{k + 1}", "domain": "mine"} if k + 1 < depth else last or {"op_type": "Sin"}
        nodes = [helper.make_node(inputs=[f"v{i}"], outputs=[f"v{i + 1}"], **callee) for i in range(copies)]
        model.functions.append(helper.make_function("mine", f"f{k}", ["v0"], [f"v{copies}"], nodes, model.opset_import))
    return model


def test_nesting_up_to_the_limit_works():
    feeds = [{"n": np.array(n), "x": normal(3)} for n in (0, 1)]
    optimized(nest(limits.MOST_DEPTH), feeds)


@pytest.mark.parametrize("depth", [limits.MOST_DEPTH + 1, 60])  # protobuf itself gives up on the second
def test_deeper_nesting_is_refused(depth, tmp_path):
    (tmp_path / "deep.onnx").write_bytes(nest(depth).SerializeToString())
    with pytest.raises(OnnxloopError, match=f"more than {limits.MOST_DEPTH} deep"):
        onnxloop.optimize(tmp_path / "deep.onnx")


def test_a_result_that_protobuf_could_not_read_is_refused():
    limits.require_readable(onnx.load_from_string(nest(30).SerializeToString()))
    with pytest.raises(OnnxloopError, match="more than 30 deep"):
        limits.require_readable(nest(31))


def test_functions_count_once_for_each_call():
    assert onnxloop.convert(calls(5, 10)).model
    with pytest.raises(OnnxloopError, match="more than 1,000,000 nodes"):
        onnxloop.optimize(calls(20, 10))
    with pytest.raises(OnnxloopError, match="deep"):
        onnxloop.optimize(calls(2, 1, last={"op_type": "f0", "domain": "mine"}))


def counted(*trips):
    body = "<body = b (int64 i, bool c, float s) => (bool d, float t) { d = Identity(c) u = Cos(s) t = Mul(u, s) }>"
    loops = " ".join(f'x{k + 1} = Loop(n{k}, "", x{k}) {body}' for k in range(len(trips)))
    return parse(f"g (float x0) => (float x{len(trips)}) {{ {loops} }}", **{f"n{k}": n for k, n in enumerate(trips)})


def test_unrolling_is_bounded_for_the_whole_model(monkeypatch):
    result, journal = optimized(counted(10**12), [], unroll=True)
    assert operators(result)["Loop"] == 1 and "too many nodes" in reasons(journal, "unroll")
    monkeypatch.setattr(unroll, "MOST_NODES", 100)
    result, _ = optimized(counted(20, 21, 22), [{"x0": normal()}], unroll=True)
    assert operators(result)["Loop"] == 2


def test_a_vast_constant_stays_a_computation():
    model = parse("g () => (float y) { a = ConstantOfShape(shape) y = ReduceSum<keepdims = 0>(a) }", shape=[2**20] * 2)
    assert onnxloop.optimize(model, check=False).model.ByteSize() < 1000


@pytest.mark.parametrize("limit", ["MOST_RESULT_BYTES", "MOST_MODEL_BYTES"])
def test_constants_that_double_stop_being_folded(limit, monkeypatch):
    monkeypatch.setattr(fold, limit, 1 << 20)
    steps = " ".join(f"b{k} = Sin(a{k}) a{k + 1} = Concat<axis = 0>(a{k}, b{k})" for k in range(40))
    result = rewritten(parse(f"g () => (float[N] a40) {{ {steps} }}", a0=normal(32)), Settings(), Journal())
    assert 1 << 16 < constant_bytes(result.versions[0].graph) <= 2 << 20
    assert Summary.of(result.written(Journal())).constant_bytes < 1.1 * 2**20


def test_a_model_that_never_ends_is_not_checked(monkeypatch):
    monkeypatch.setattr(probes, "FIRST_RUN_SECONDS", 0.2)
    monkeypatch.setattr(probes, "SEARCH_SECONDS", 0.2)
    model = loop("(float x) => (float y)", ["float s = x -> t -> y"], "t = Sin(s)", limit='""', start="yes", yes=True)
    verdict = onnxloop.optimize(model).check
    assert verdict.status == "not checked" and "no result after" in verdict.reason


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the memory limited")
def test_the_check_has_a_memory_limit(monkeypatch):
    text = "g (float x) => (float y) { a = Expand(x, shape) b = Sin(a) y = ReduceSum<keepdims = 0>(b) }"
    monkeypatch.setattr(check, "WORKING_BYTES", 1 << 30)
    verdict = onnxloop.optimize(parse(text, shape=[2**29])).check
    assert verdict.status == "not checked" and "alloc" in verdict.reason


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the memory limited")
def test_a_result_is_not_blamed_for_the_memory_that_the_check_holds(monkeypatch):
    text = "g (float x) => (float y) { a = Expand(x, shape) y = ReduceMax<keepdims = 0>(a) }"
    monkeypatch.setattr(check, "WORKING_BYTES", 1 << 30)
    with check.Checker(model := parse(text, shape=[2**27]), {}) as checker:
        assert checker.compare(checker.stage(model)).notes == []
        assert "alloc" in checker.compare(checker.stage(parse(text, shape=[2**30]))).reason


def test_vast_inputs_and_outputs_are_not_checked(monkeypatch):
    verdict = onnxloop.optimize(parse("g (float[1000000,1000000] x) => (float[A,B] y) { y = Sin(x) }")).check
    assert verdict.status == "not checked" and "1,000,000,000,000 elements" in verdict.reason
    monkeypatch.setattr(check, "MOST_OUTPUT_BYTES", 1 << 20)
    verdict = onnxloop.optimize(parse("g (float x) => (float[N] y) { y = Expand(x, shape) }", shape=[2**20])).check
    assert verdict.status == "not checked" and "outputs take 4 MiB" in verdict.reason


@pytest.mark.parametrize(("original_too", "status"), [(True, "passed"), (False, "differs")])
def test_a_crash_counts_unless_the_original_can_crash_too(original_too, status, monkeypatch):
    model, run = parse("g (float[N] x) => (float[N] y) { y = Sin(x) }"), Runner.run
    with check.Checker(model, {}) as checker:
        result, found = checker.stage(model), len(checker.probes)

        def crashing(runner, program, feed, timeout):
            if not feed["x"].size and (original_too or program.path == result.path):
                raise CrashError("crashed")
            return run(runner, program, feed, timeout)

        monkeypatch.setattr(Runner, "run", crashing)
        verdict = checker.compare(result)
    assert (verdict.status, verdict.probes, len(verdict.notes)) == (status, found - original_too, original_too)


def test_the_cache_keeps_what_was_used_last(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXLOOP_CACHE", str(tmp_path))
    monkeypatch.setattr(toolchain, "MOST_CACHED_BYTES", 3500)
    (tmp_path / "notes.txt").write_bytes(bytes(5000))
    for key in (0, 1, 2, 0, 3):
        toolchain.cached(key, ".so", lambda: bytes(1000))
        for path in tmp_path.iterdir():  # a file system's clock may be coarse
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert [len(toolchain.cached(key, ".so", bytes)) for key in (0, 2, 3, 1)] == [1000, 1000, 1000, 0]
    assert (tmp_path / "notes.txt").exists()


def test_the_cache_is_pruned_safely_by_many_at_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ONNXLOOP_CACHE", str(tmp_path))
    monkeypatch.setattr(toolchain, "MOST_CACHED_BYTES", 3500)
    keys = [bytes([number % 7]) for number in range(300)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda key: toolchain.cached(key, ".so", lambda: key * 1000), keys))
    assert found == [key * 1000 for key in keys] and not caplog.messages
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 3500
