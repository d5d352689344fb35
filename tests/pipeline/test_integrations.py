"""The recipes of the docs, each in the real tool. A test skips where its tool is not installed."""

import json
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from doc_examples import ROOT, blocks_of, furnish, recurrent_model, shell
from google.protobuf import text_format

import onnxloop
from outer_support import floats, outputs_of, parse
from robust.robust_support import recurrence, with_side_file


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason=f"{module} is not installed")


@pytest.fixture
def folder(tmp_path):
    furnish(tmp_path)
    return tmp_path


@pytest.fixture
def recipe(request):
    """The block of the docs that names the test."""
    blocks = [*blocks_of("docs/deployment.md"), *blocks_of("docs/pipelines.md")]
    (code,) = [block.code for block in blocks if block.marker == f"run by {request.node.name}"]
    return code


def assert_compiled(model, library):
    options, feed = onnxruntime.SessionOptions(), {"x": floats(9, 4), "h0": floats(4)}
    options.register_custom_ops_library(str(library))
    options.optimized_model_filepath = str(loaded := Path(model).with_suffix(".loaded"))
    session = onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
    assert "onnxloop" in {node.domain for node in onnx.load(loaded, "protobuf").graph.node}  # not its fallback
    for got, expected in zip(session.run(None, feed), outputs_of(recurrent_model(), feed), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_c_program(folder, recipe):
    header = os.environ.get("ONNXRUNTIME_C_API_HEADER")
    if not header or not shutil.which("cc"):
        pytest.skip("needs cc, and ONNXRUNTIME_C_API_HEADER set to the path of onnxruntime_c_api.h")
    (runtime,) = Path(onnxruntime.__file__).with_name("capi").glob("libonnxruntime.so.*")
    (folder / "ort/lib").mkdir(parents=True)
    (folder / "ort/include").symlink_to(Path(header).parent)
    for name in ("libonnxruntime.so", "libonnxruntime.so.1"):
        (folder / "ort/lib" / name).symlink_to(runtime)
    printed = shell(recipe, folder, ORT=str(folder / "ort")).splitlines()[-2:]
    x = (np.arange(400, dtype=np.float32) % 7 / 7).reshape(100, 4)
    for line, name, array in zip(printed, "yh", outputs_of(recurrent_model(), {"x": x, "h0": x[0]}), strict=True):
        assert line.split()[:2] == [name, str(array.size)]
        assert float(line.split()[2]) == pytest.approx(array.sum(), rel=1e-4)
    assert "python" not in shell("ldd run_model build/model.kernels.so", folder).lower()
    assert "absent.so" in shell("! ./run_model build/model.onnx ./absent.so 5 2>&1", folder)


@needs("distributed")
def test_dask(folder, recipe):
    feeds = {f"{steps}.npz": {"x": floats(steps, 4), "h0": floats(4)} for steps in (1, 2, 7, 30, 31, 100)}
    (folder / "inputs").mkdir()
    for name, feed in feeds.items():
        np.savez(folder / "inputs" / name, **feed)
    shell(recipe, folder)
    for name, feed in feeds.items():
        with np.load(folder / "outputs" / name) as got:
            np.testing.assert_allclose(got["y"], outputs_of(recurrent_model(), feed)[0], atol=1e-5)


@needs("olive")
def test_olive(folder, recipe):
    shell(recipe, folder, CI="1")  # the one setting under which Olive sends no telemetry at all
    (library,) = (folder / "build").rglob("*.kernels.*")
    assert_compiled(library.with_name("model.onnx"), library)


@needs("olive")
@pytest.mark.parametrize("compiles", [False, True])
def test_olive_keeps_side_files(tmp_path, monkeypatch, compiles):
    monkeypatch.setenv("CI", "1")
    from olive.model import ONNXModelHandler
    from olive.passes.olive_pass import create_pass_from_dict

    from onnxloop.integrations.olive import OnnxLoop

    source, model = with_side_file(tmp_path / "in"), recurrence()
    stored, feed = onnx.load(source, load_external_data=False), {"x": floats(9, 32), "h0": floats(32)}
    adapter = next(tensor for tensor in stored.graph.initializer if tensor.name == "u")
    del adapter.external_data[:]
    adapter.external_data.add(key="location", value="dummy-location.bin")  # as Olive's ExtractAdapters leaves it
    source.write_bytes(stored.SerializeToString())
    np.savez(source.with_name("adapter.npz"), u=onnx.numpy_helper.to_array(model.graph.initializer[0]))
    np.savez(source.with_name("constants.npz"), h0=feed["h0"])
    source.with_name("tokenizer.json").write_text("{}")
    handler = ONNXModelHandler(
        source.parent,
        source.name,
        model_attributes={"additional_files": [str(source.with_name("tokenizer.json"))]},
        external_initializers_file_name="adapter.npz",
        constant_inputs_file_name="constants.npz",
    )
    config = {"compile": compiles, "options": {"require_check": True}}
    result = create_pass_from_dict(OnnxLoop, config, disable_search=True).run(handler, str(tmp_path / "out"))
    shutil.rmtree(source.parent)
    assert Path(result.constant_inputs_path) == tmp_path / "out/constants.npz"
    assert (tmp_path / "out/tokenizer.json").exists() and bool(list(tmp_path.glob("out/*.kernels.*"))) == compiles
    session = result.prepare_session(execution_providers=["CPUExecutionProvider"])
    assert [value.name for value in session.get_inputs()] == list(feed)
    for got, expected in zip(session.run(None, feed), outputs_of(model, feed), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.skipif(not shutil.which("dvc"), reason="dvc is not installed")
def test_dvc(folder, recipe):
    quiet = {"DVC_NO_ANALYTICS": "1", "CI": "1", "DVC_SITE_CACHE_DIR": str(folder / ".site")}
    shell(f"git init -q && dvc init -q\n{recipe}", folder, **quiet)
    assert [gate["passed"] for gate in json.loads((folder / "record.json").read_text())["gates"]] == [True, True]
    assert "up to date" in shell("dvc repro", folder, **quiet)
    assert_compiled(folder / "build/model.onnx", folder / "build/model.kernels.so")


def test_ci_job(tmp_path):
    for name in ("first", "second"):
        (tmp_path / "models" / name).mkdir(parents=True)
        onnx.save(recurrent_model(), tmp_path / "models" / name / "model.onnx")
    script = (ROOT / "examples/ci/github.yml").read_text().split("run: |\n")[1].split("      - uses")[0]
    shell(script.replace("--min-speedup 1.5", ""), tmp_path)  # no test depends on a time
    records = [json.loads(line) for line in (tmp_path / "reports/records.jsonl").read_text().splitlines()]
    assert [record["library_path"] for record in records] == [
        f"build/{n}/model.kernels.so" for n in ("first", "second")
    ]
    assert (tmp_path / "reports/second/model.html").exists()


def test_triton_layout(folder):
    compiled = onnxloop.compile(folder / "model.onnx", folder / "out.onnx", check=False)
    onnxloop.triton(compiled.output, folder / "repository/rnn", library=compiled.library_path, model_version=3)
    version = folder / "repository/rnn/3"
    assert f'op_library_filename: "{version}/model.kernels.so"' in (version.parent / "config.pbtxt").read_text()
    assert_compiled(version / "model.onnx", version / "model.kernels.so")


@needs("tritonclient")
def test_triton_config_fits_the_schema(tmp_path):
    from tritonclient.grpc import model_config_pb2 as schema

    types = [
        "float",
        "double",
        "float16",
        "bfloat16",
        "bool",
        "string",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
    ]
    inputs = ", ".join(f"{name}[N,2] x_{name}" for name in types)
    model = parse(f"g ({inputs}, int64 n, float w) => (int64 m) <float w = {{1}}> {{ m = Neg(n) }}")
    model.graph.input[0].name = odd = 'é" }\nbackend: "python\\'
    (library := tmp_path / "k.so").write_bytes(b"never loaded")
    onnxloop.triton(model, tmp_path / "m", library=library, served_from="/models")
    config = text_format.Parse((tmp_path / "m/config.pbtxt").read_text(), schema.ModelConfig())
    assert (config.name, config.backend, config.input[0].name) == ("m", "onnxruntime", odd)
    assert [list(value.dims) for value in config.input] == [[-1, 2]] * len(types) + [[1]]
    assert len({value.data_type for value in config.input}) == len(types)
    assert config.model_operations.op_library_filename == ["/models/m/1/model.kernels.so"]


def test_triton_refuses_what_it_cannot_describe(tmp_path):
    model = parse("g (float[2] x) => (seq(float[2]) s) { s = SequenceConstruct(x) }")
    with pytest.raises(onnxloop.OnnxloopError, match="Triton has no type for output 's'"):
        onnxloop.triton(model, tmp_path / "m")
    assert not list(tmp_path.iterdir())
