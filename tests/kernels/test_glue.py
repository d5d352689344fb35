"""The glue between kernels and ONNX Runtime."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from handwritten import Handwritten, source_of
from standalone import KernelError, run_kernel, runs_natively

from onnxloop.kernels.build import toolchain
from onnxloop.kernels.build.targets import AVX2, host_target
from onnxloop.kernels.build.toolchain import NATIVE, build_library, native_files
from support import session

TARGET = host_target()
VARIANTS = [variant for variant in TARGET.variants if runs_natively(variant)] if TARGET else []
pytestmark = pytest.mark.skipif(not VARIANTS, reason="this machine runs no kernels")

MANY, MIB = 300, 1 << 20
PREAMBLE = """
#define OUTPUT(size) i64 *y = call->output(call, 0, (i64[]){size}, 1); if (!y) return "no output"

typedef struct { Call *call; const i64 *x; i64 *y; } Squares;

static void square(void *arguments, size_t i) {
    Squares *s = arguments;
    volatile i64 *scratch = s->call->acquire(s->call, 8 * (i % 7 + 1));
    for (int k = 0; k < 500; k++) *scratch = s->x[i];
    s->y[i] = *scratch * s->x[i];
    s->call->release(s->call, (void *)scratch);
}
"""


def kernel(name, body, inputs=1, **options):
    return Handwritten(name, ["i8"] * inputs, ["i8"], body, **options)


KERNELS = [
    kernel("Lanes", "OUTPUT(1); *y = LANES;"),
    kernel("Copy", 'OUTPUT(n); if (!x0) return "no input"; for (i64 i = 0; i < n; i++) y[i] = x0[i];'),
    kernel("Fail", 'if (*x0) return "index out of range"; OUTPUT(0);'),
    kernel("Twice", 'OUTPUT(2); if (call->output(call, 0, x0, 1) != y) return "moved"; y[0] = y[1] = 0;'),
    kernel("Capacity", "if (call->capacity < *x0) return NEEDS_CAPACITY; OUTPUT(1); *y = call->capacity;"),
    kernel(
        "Scarce",  # it needs x0[0] bytes, and cannot have more than x0[1]
        """if (!call->acquire(call, call->capacity > x0[1] ? -1 : 0)) return "out of memory";
        if (call->capacity < *x0) return NEEDS_CAPACITY;
        OUTPUT(1); *y = call->capacity;""",
    ),
    kernel("Squares", "OUTPUT(n); call->parallel(call, square, &(Squares){call, x0, y}, n);"),
    kernel(
        "Blocks",  # their addresses; it leaves releasing them to the glue
        """OUTPUT(n);
        for (i64 i = 0; i < n; i++) {
            if (!(y[i] = (i64)call->acquire(call, x0[i]))) return "out of memory";
            __builtin_memset((void *)y[i], 1, x0[i] + 256);
        }""",
    ),
    kernel(
        "Setup",
        "OUTPUT(3); i64 *kept = call->constants; y[0] = kept[0], y[1] = kept[1], y[2] = (i64)kept % 64;",
        setup="""
            static i64 count;
            if (*x0 < 0) return "bad weights";
            for (volatile int k = 0; k < 1000000; k++);
            i64 *kept = call->constants;
            kept[0] = *x0, kept[1] = __atomic_add_fetch(&count, 1, __ATOMIC_RELAXED);""",
        constant_bytes=16,
    ),
    kernel(
        "Many",
        f"OUTPUT({MANY}); for (int i = 0; i < {MANY}; i++) y[i] = ((i64 *)call->inputs[i])[call->shapes[i][0] - 1];",
        inputs=MANY,
    ),
]


def write_library(path, kernels=KERNELS, variants=VARIANTS):
    path.write_bytes(build_library({variant: source_of(kernels, variant, PREAMBLE) for variant in variants}, TARGET))
    return path


@pytest.fixture(scope="module", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXLOOP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("ONNXLOOP_VARIANT", raising=False)
        yield


@pytest.fixture(scope="module", params=["lent shapes", "copied shapes"])
def library(request, tmp_path_factory):
    """The second takes the path for runtimes that cannot lend shapes."""
    files = native_files()
    if request.param == "copied shapes":
        files["ort_api.h"], count = re.subn(
            r"SHAPE_REFERENCE_API = \d+", "SHAPE_REFERENCE_API = 999", files["ort_api.h"]
        )
        assert count == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toolchain, "native_files", lambda: files)
        return write_library(tmp_path_factory.mktemp("glue") / "kernels.so")


def model_of(name, inputs=1):
    """One node, whose function negates. The ranks are left open."""
    names = [f"x{i}" for i in range(inputs)]
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17, "onnxloop": 1]>
        g ({", ".join(f"int64[] {x}" for x in names)}) => (int64[] y) {{ y = onnxloop.{name}({", ".join(names)}) }}
        <domain: "onnxloop", opset_import: ["": 17]> {name} ({", ".join(names)}) => (y) {{ y = Neg(x0) }}""")


def load(library, name, inputs=1, threads=1):
    loaded = session(model_of(name, inputs), library, threads)
    return lambda *xs: loaded.run(None, {f"x{i}": np.array(x, np.int64) for i, x in enumerate(xs)})[0].tolist()


def test_the_widest_variant_runs_unless_narrowed(library, monkeypatch):
    assert load(library, "Lanes")([1]) == [VARIANTS[0].cpu.lanes]
    for name, expected in [*((variant.name, variant.cpu.lanes) for variant in VARIANTS), ("none", -1)]:
        monkeypatch.setenv("ONNXLOOP_VARIANT", name)
        assert load(library, "Lanes")([1]) == [expected]


def test_a_library_may_lack_variants(tmp_path):
    assert load(write_library(tmp_path / "narrow.so", variants=VARIANTS[-1:]), "Lanes")([1]) == [VARIANTS[-1].cpu.lanes]


def test_an_unknown_kernel_is_left_to_its_function(library):
    assert load(library, "Stale")([1]) == [-1]


def test_empty_tensors_have_addresses(library):
    copy = load(library, "Copy")
    assert (copy([]), copy([1, 2])) == ([], [1, 2])


def test_many_inputs(library):
    assert load(library, "Many", MANY)(*(range(i + 1) for i in range(MANY))) == list(range(MANY))


@pytest.mark.parametrize(("x", "rank"), [(1, 0), ([[1]], 2)])
def test_a_wrong_rank_is_refused(library, x, rank):
    with pytest.raises(Exception, match=f"input 0 has rank {rank}, but was compiled for rank 1"):
        load(library, "Copy")(x)


def test_a_message_becomes_an_error_and_the_session_lives_on(library):
    fail = load(library, "Fail")
    with pytest.raises(Exception, match="index out of range"):
        fail([1])
    assert fail([0]) == []


def test_an_output_may_be_asked_for_again_but_not_reshaped(library):
    twice = load(library, "Twice")
    assert twice([2]) == [0, 0]
    with pytest.raises(Exception, match=r"(?i)shape"):
        twice([3])


def test_capacity_grows_and_is_remembered(library):
    capacity = load(library, "Capacity")
    assert [capacity([size]) for size in (MIB, MIB + 1, 9 * MIB, 1)] == [[MIB], [4 * MIB], [16 * MIB], [16 * MIB]]
    with pytest.raises(Exception, match="does not end"):
        capacity([2**63 - 1])
    assert capacity([1]) == [16 * MIB]
    assert load(library, "Capacity")([1]) == [MIB]


def test_a_guess_that_memory_does_not_allow_gives_way_to_a_smaller_one(library):
    scarce = load(library, "Scarce")
    assert 70 * MIB <= scarce([70 * MIB, 100 * MIB])[0] <= 100 * MIB
    assert scarce([1, 3 * MIB])[0] <= 3 * MIB
    with pytest.raises(Exception, match="out of memory"):
        scarce([9 * MIB, 8 * MIB])


def test_blocks_are_aligned_and_reused(library):
    blocks, sizes = load(library, "Blocks"), [0, 100, 1 << 20, 5000]
    first = blocks(sizes)
    assert len(set(first)) == len(sizes)
    assert all(address % 64 == 0 for address in first)
    assert blocks(sizes[::-1]) == first[::-1]
    for impossible in (-1, 2**62, 2**63 - 1):
        with pytest.raises(Exception, match="out of memory"):
            blocks([*sizes, impossible])
    assert blocks(sizes) == first


def test_setup_runs_once_for_each_instance(library):
    first, second = load(library, "Setup"), load(library, "Setup")
    with pytest.raises(Exception, match="bad weights"):
        first([-1])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(first, [[x] for x in range(64)]))
    _, count, misalignment = results[0]
    assert results == results[:1] * 64
    assert misalignment == 0
    assert second([99]) == [99, count + 1, 0]


@pytest.mark.parametrize("threads", [1, 3])
def test_many_threads_on_one_session(library, threads):
    squares, inputs = load(library, "Squares", threads=threads), [range(n, 2 * n) for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(squares, inputs)) == [[x * x for x in xs] for xs in inputs]


def test_libraries_keep_to_their_own_kernels(tmp_path):
    paths = [write_library(tmp_path / f"{n}.so", [kernel("Which", f"OUTPUT(1); *y = {n};")]) for n in range(2)]
    ctypes.CDLL(str(paths[0]), ctypes.RTLD_GLOBAL)
    sessions = [load(path, "Which") for path in paths * 2]
    assert [which([0]) for which in sessions] == [[0], [1], [0], [1]]


@pytest.mark.parametrize("folder", [".", "{}"], ids=["relative", "absolute"])
def test_a_library_may_be_replaced_while_its_sessions_live(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    path, sessions = f"{folder.format(tmp_path)}/kernels.so", {}
    for n in range(6):
        write_library(tmp_path / "new", [kernel("Which", f"OUTPUT(1); *y = {n % 3};")]).replace(path)
        sessions[n] = load(path, "Which")
        assert load(path, "Which")([0]) == [n % 3]
        sessions.pop(n - 2, None)  # which frees an inode, too
        assert all(which([0]) == [k % 3] for k, which in sessions.items())


def test_an_old_cpu_gets_a_narrower_variant_or_none(tmp_path):
    """The stand-in runtime exits with 42 as soon as the library registers anything."""
    if AVX2 not in VARIANTS or not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-x86_64")
    (tmp_path / "main.c").write_text("""
        #include <dlfcn.h>
        #include <stdlib.h>
        #include "ort_api.h"
        static OrtStatus *create(const char *name, OrtCustomOpDomain **domain) { _Exit(42); }
        static OrtStatus *unset(const OrtSessionOptions *options, const char *key, int *set) { return *set = 0, NULL; }
        static OrtApi api = {.CreateCustomOpDomain = create};
        static const OrtApi *get(uint32_t version) { return &api; }
        static const char *release(void) { return "1.17.0"; }
        int main(int count, char **arguments) {
            api.HasSessionConfigEntry = unset;
            void *(*enter)(void *, OrtApiBase *) = dlsym(dlopen(arguments[1], RTLD_NOW), "RegisterCustomOps");
            return enter(NULL, &(OrtApiBase){get, release}) != NULL;
        }""")
    toolchain.zig_compiler(TARGET.triple).run([f"-I{NATIVE}", "-O2", "main.c", "-o", "main"], tmp_path)
    both = write_library(tmp_path / "both.so", variants=TARGET.variants)
    widest = write_library(tmp_path / "widest.so", variants=TARGET.variants[:1])
    for cpu, path, status in [("Haswell", both, 42), ("Haswell", widest, 0), ("Nehalem", both, 0)]:
        done = subprocess.run(["qemu-x86_64", "-cpu", cpu, tmp_path / "main", path], capture_output=True)
        assert done.returncode == status, (cpu, path.name, done.stderr)


def test_the_glue_under_sanitizers(tmp_path, monkeypatch):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    monkeypatch.setenv("CC", "gcc -fsanitize=address,undefined -fno-sanitize-recover=all")
    path = write_library(tmp_path / "sanitized.so", variants=VARIANTS[:1])
    preloaded = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    script = f"""
import test_glue as tests
tests.test_many_threads_on_one_session({str(path)!r}, 3)
for name in ("many_inputs", "empty_tensors_have_addresses", "blocks_are_aligned_and_reused"):
    getattr(tests, "test_" + name)({str(path)!r})"""
    environment = os.environ | {
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_standalone_caller_agrees():
    def run(name, x):
        index = [kernel.name for kernel in KERNELS].index(name)
        source = source_of(KERNELS, VARIANTS[0], PREAMBLE)
        return run_kernel(source, VARIANTS[0], index, [np.array(x, np.int64)], sanitize=True)[0].tolist()

    assert [run("Copy", []), run("Capacity", [257]), run("Squares", [2, 3])] == [[], [1024], [4, 9]]
    assert run("Setup", [5]) == [5, 1, 0]
    with pytest.raises(KernelError, match="index out of range"):
        run("Fail", [1])


def test_our_declarations_match_the_real_header(tmp_path):
    header = os.environ.get("ONNXRUNTIME_C_API_HEADER")
    if not header:
        pytest.skip("set ONNXRUNTIME_C_API_HEADER to the path of onnxruntime_c_api.h, from release 1.24 or later")
    ours = native_files()["ort_api.h"]
    operator = ours.partition("struct OrtCustomOp {")[2]
    members = {
        "OrtApiBase": ["GetApi", "GetVersionString"],
        "OrtApi": ["CreateStatus", *re.findall(r"SLOT\(\d+, [^,]+, (\w+)", ours)],
        "OrtCustomOp": ["version", *re.findall(r"\*([A-Z]\w+)", operator)],
    }
    facts = [f"offsetof({name}, {member})" for name in members for member in members[name]]
    prints = "".join(f'printf("{fact} %d\\n", (int){fact});' for fact in [*facts, "ORT_FAIL", "ORT_INVALID_ARGUMENT"])

    def layout(path):
        program = f'#include <stddef.h>\n#include <stdio.h>\n#include "{path}"\nint main(void) {{ {prints} }}'
        (tmp_path / "layout.c").write_text(program)
        toolchain.compiler_for(TARGET).run(["-O2", "layout.c", "-o", "layout"], tmp_path)
        return subprocess.check_output([tmp_path / "layout"], text=True).splitlines()

    assert layout(NATIVE / "ort_api.h") == layout(Path(header).absolute())
