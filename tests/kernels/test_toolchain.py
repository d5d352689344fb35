"""Building libraries: every target, the same bytes each time, the cache, and failures."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from handwritten import Handwritten, source_of

from onnxloop import OnnxloopError
from onnxloop.kernels.build import targets, toolchain
from onnxloop.kernels.build.targets import TARGETS, host_target
from onnxloop.kernels.build.toolchain import Compiler, build_library, native_files

HOST = host_target()
pytestmark = pytest.mark.skipif(HOST is None, reason="no kernels are built for this machine")
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

# Needs libm, a large stack frame and half floats, each of which a platform may want a runtime library for.
BODY = """
    volatile f32 large[5000];
    large[n] = round_half_f32(tan_f32(x0[0])) + sigmoid_f64(x0[1]) + rem_f32(x0[0], x0[1]) + acosh_f32(x0[2]);
    vf32 y = pow_vf32(sin_vf32(load_some_vf32(x0, n)), splat_vf32(large[n]));
    store_some_vf32(call->output(call, 0, &n, 1), round_half_vf32(y), n);"""
MAGIC = {".so": b"\x7fELF", ".dylib": b"\xcf\xfa\xed\xfe", ".dll": b"MZ"}


def build(target=HOST, body=BODY):
    kernels = [Handwritten("Example", ["f4"], ["f4"], body)]
    return build_library({variant: source_of(kernels, variant) for variant in target.variants}, target)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXLOOP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def made(monkeypatch):
    """The files that the compiler is asked for."""
    names, run = [], Compiler.run

    def spy(self, arguments, folder):
        names.append(arguments[-1])
        run(self, arguments, folder)

    monkeypatch.setattr(Compiler, "run", spy)
    return names


@pytest.mark.parametrize(
    ("name", "cc"), [*((name, "") for name in TARGETS), pytest.param(HOST and HOST.name, "gcc", marks=needs_gcc)]
)
def test_every_target_builds_to_the_same_bytes_each_time(name, cc, cache, monkeypatch):
    monkeypatch.setenv("CC", cc)
    library = build(TARGETS[name])
    assert library.startswith(MAGIC[TARGETS[name].suffix])
    assert b"RegisterCustomOps" in library
    assert not re.search(rb"onnxloop-|site-packages|/tmp/", library)
    shutil.rmtree(cache)
    assert build(TARGETS[name]) == library


@pytest.mark.parametrize("name", ["linux-x86_64", "linux-arm64"])
def test_exports_and_the_oldest_glibc(name, tmp_path):
    if not shutil.which("nm"):
        pytest.skip("needs nm")
    (path := tmp_path / "kernels.so").write_bytes(build(TARGETS[name]))
    symbols = subprocess.check_output(["nm", "-D", path], text=True)
    exported = set(re.findall(r"^\w+ \w (\w+)", symbols, re.MULTILINE))
    assert exported == {"RegisterCustomOps", *(f"kernels_{variant.name}" for variant in TARGETS[name].variants)}
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", symbols))) <= 17


def test_the_library_and_the_glue_are_cached(made):
    library = build()
    assert "register.o" in made
    made.clear()
    assert build() == library
    assert not made
    assert build(body="") != library
    assert made
    assert "register.o" not in made


def test_a_changed_header_is_not_served_from_the_cache(monkeypatch):
    library, files = build(), native_files()
    files["vector_math.h"] = files["vector_math.h"].replace("0x1p19f", "0x1p18f")
    monkeypatch.setattr(toolchain, "native_files", lambda: files)
    assert build() != library


@needs_gcc
def test_cc_builds_for_this_machine_only(monkeypatch):
    other = next(target for target in TARGETS.values() if target != HOST and target.suffix == ".so")
    libraries, others = set(), set()
    for cc in ("", "gcc", "gcc -fsanitize=undefined"):
        monkeypatch.setenv("CC", cc)
        libraries.add(build(body=""))
        others.add(build(other, body=""))
    assert (len(libraries), len(others)) == (3, 1)


def test_a_damaged_entry_is_made_again(cache):
    library = build()
    for entry in cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:100])
    assert build() == library


def test_concurrent_builds(cache):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(build, [HOST] * 4))) == 1
    assert sorted(entry.suffix for entry in cache.iterdir()) == sorted([*[".o"] * len(toolchain.GLUE), HOST.suffix])


def test_caches_that_cannot_be_written(tmp_path, monkeypatch):
    library = build()
    (blocked := tmp_path / "file").touch()  # unlike permissions, this stops root too
    monkeypatch.setenv("ONNXLOOP_CACHE", str(blocked / "onnxloop"))
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(blocked / "zig"))
    assert build() == library


@pytest.mark.parametrize(
    ("cc", "body", "cause"),
    [
        ("", "undeclared(n);", r"zig failed: \w+\.c:\d+.*undeclared"),
        ("", "extern void absent(void); absent();", "zig failed: .*absent"),
        pytest.param("gcc", "undeclared(n);", r"gcc failed: \w+\.c:\d+.*undeclared", marks=needs_gcc),
        pytest.param("gcc", "extern void absent(void); absent();", "gcc failed: .*absent", marks=needs_gcc),
        ("no-such-compiler -O1", "", "cannot run the C compiler no-such-compiler"),
        ("false", "", "false failed: exit status 1"),
        ("'unclosed", "", "CC is not a command line"),
    ],
)
def test_a_failure_is_one_line_that_names_the_cause(cc, body, cause, monkeypatch):
    monkeypatch.setenv("CC", cc)
    with pytest.raises(OnnxloopError, match=cause) as caught:
        build(body=body)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("system", "machine", "name"),
    [
        ("linux", "x86_64", "linux-x86_64"),
        ("linux", "aarch64", "linux-arm64"),
        ("darwin", "arm64", "macos-arm64"),
        ("win32", "AMD64", "windows-x86_64"),
        ("darwin", "x86_64", None),
    ],
)
def test_host_target(system, machine, name, monkeypatch):
    monkeypatch.setattr(targets.sys, "platform", system)
    monkeypatch.setattr(targets.platform, "machine", lambda: machine)
    assert host_target() == TARGETS.get(name)
