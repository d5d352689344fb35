"""A file that parses but is damaged gives a result or one line, never an internal error."""

import mutations
import onnx
import pytest
from robust_support import recurrence

import onnxloop
from onnxloop import OnnxloopError
from support import assert_close, normal, parse, session

VERBS = {
    "optimize": {"check": False},
    "compile": {"check": False},
    "inspect": {},
    "grad": {"wrt": "x"},
    "prepare": {"check": False, "device": "cpu"},
}


@pytest.mark.parametrize("verb", VERBS)
def test_a_loop_without_a_body(verb):
    model = recurrence()
    model.graph.node[-1].attribute[0].name = "bodx"
    with pytest.raises(OnnxloopError, match="not valid ONNX"):
        getattr(onnxloop, verb)(model, **VERBS[verb])


def test_what_only_onnx_runtime_refuses():
    model = parse("""g (float[T,2] x) => (float[T,2] y, float[T,2] z) {
        y, z = Scan(x) <num_scan_inputs = 1, scan_output_directions = [0],
            body = b (float[2] r) => (float[2] o, float[2] p) { o = Sin(r) p = Cos(r) }>
    }""")
    with pytest.raises(OnnxloopError, match=r"ONNX Runtime cannot load the model.*scan_output_directions"):
        onnxloop.optimize(model, check=False)


def test_damage_that_an_option_or_a_report_meets(tmp_path):
    model = recurrence()
    model.graph.node[0].domain = "nowhere"
    with pytest.raises(OnnxloopError, match="not valid ONNX"):
        onnxloop.convert(model, outputs="n")
    model = recurrence()
    model.graph.input[0].type.tensor_type.elem_type = 99
    with pytest.raises(OnnxloopError, match="not valid ONNX"):
        onnxloop.triton(model, tmp_path)


@pytest.mark.parametrize(("size", "message"), [(2**62, "which no memory holds"), (2**35, "not enough memory")])
def test_a_size_past_all_memory(size, message):
    def allocate(stage):
        raise MemoryError

    with pytest.raises(OnnxloopError, match=message):
        onnxloop.optimize(
            parse(f"g (float[{size}] x) => (float[N] y) {{ y = Sin(x) }}"), check=False, progress=allocate
        )


def test_a_fault_on_a_valid_model_is_not_blamed_on_it():
    with pytest.raises(ZeroDivisionError):
        onnxloop.optimize(recurrence(), check=False, progress=lambda stage: 1 / 0)


@pytest.mark.parametrize("as_file", [False, True])
def test_names_and_doc_strings_that_are_not_utf8(as_file, tmp_path):
    model = recurrence()
    model.doc_string = model.graph.node[0].doc_string = model.graph.node[-1].name = "CAFE"
    model.metadata_props.add(key="blob", value="CAFE")
    data = model.SerializeToString().replace(b"CAFE", b"caf\xe9").replace(b"shape", b"sh\xffpe")
    (path := tmp_path / "in.onnx").write_bytes(data)
    given = path if as_file else onnx.load(path)
    result = onnxloop.optimize(given, check=False)
    feed = {"x": normal(5, 32), "h0": normal(32)}
    assert result.rewrites and (as_file or given.SerializeToString() == data)
    assert_close(session(result.model).run(None, feed), session(recurrence()).run(None, feed))
    assert (result.model.doc_string, result.model.metadata_props[0].value) == ("caf\\xe9", b"caf\xe9")


def test_an_input_whose_name_is_not_utf8(tmp_path):
    (path := tmp_path / "in.onnx").write_bytes(recurrence().SerializeToString().replace(b"\x02h0", b"\x02h\xff"))
    with pytest.raises(OnnxloopError, match="of an input or output is not UTF-8"):
        onnxloop.convert(path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_files_damaged_at_random():
    assert {seed: fault for seed in range(150) if (fault := mutations.fault_of(seed))} == {}
