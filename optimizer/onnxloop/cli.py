"""The command line: parses options, calls the API and shows its result."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import onnxloop
from onnxloop.errors import OnnxloopError

if TYPE_CHECKING:
    from onnxloop.record import Result

app = typer.Typer(
    help="The loop compiler for ONNX.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)

Model = Annotated[Path, Argument(metavar="MODEL", help="An ONNX file, or a model that an installed converter reads.")]
Output = Annotated[Path, Option("-o", "--output", metavar="OUT.onnx", help="The file to write.")]
Outputs = Annotated[str, Option("--outputs", metavar="A,B", help="Keep only these outputs or inner values.")]
Pins = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="Pin an input and remove it.")]
Shapes = Annotated[list[str] | None, Option("--shape", metavar="NAME=1,T,80", help="Narrow an input's shape.")]
Sample = Annotated[Path | None, Option("--sample", metavar="DATA.npz", help="Inputs to check and time with.")]
Check = Annotated[bool, Option("--check/--no-check", help="Compare the result with the original, and time both.")]
Skip = Annotated[str, Option("--skip", metavar="A,B", help="Leave out these passes; `onnxloop passes` lists them.")]
Unroll = Annotated[bool, Option("--unroll", help="Remove loops whose trip count is known.")]
Small = Annotated[bool, Option("--small", help="Keep re-rolled loops even where unrolled is faster.")]
Device = Annotated[str, Option("--device", metavar="cpu|cuda", help="Where the result is meant to run.")]
Json = Annotated[bool, Option("--json", help="Print one JSON record instead of tables.")]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"onnxloop {version('onnxloop')}")
        raise typer.Exit


@app.callback()
def _common(
    _: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def convert(
    model: Model, output: Output, outputs: Outputs = "", pins: Pins = None, shapes: Shapes = None, json: Json = False
) -> None:
    """Translate a model to ONNX, without rewriting it."""
    _show(onnxloop.convert(model, output, **_interface(outputs, pins, shapes)), json)


@app.command()
def optimize(
    model: Model,
    output: Output,
    outputs: Outputs = "",
    pins: Pins = None,
    shapes: Shapes = None,
    sample: Sample = None,
    check: Check = True,
    skip: Skip = "",
    unroll: Unroll = False,
    small: Small = False,
    device: Device = "cpu",
    json: Json = False,
) -> None:
    """Rewrite a model's loops with standard operators only."""
    options = _interface(outputs, pins, shapes) | _rewrites(skip, unroll, small, device)
    with _progress() as progress:
        result = onnxloop.optimize(model, output, sample=sample, check=check, progress=progress, **options)
    _show(result, json)


@app.command()
def compile(
    model: Model,
    output: Output,
    outputs: Outputs = "",
    pins: Pins = None,
    shapes: Shapes = None,
    sample: Sample = None,
    check: Check = True,
    skip: Skip = "",
    unroll: Unroll = False,
    small: Small = False,
    device: Device = "cpu",
    target: Annotated[
        str | None, Option(metavar="OS-CPU", help="linux-x86_64, linux-arm64, macos-arm64 or windows-x86_64.")
    ] = None,
    emit_source: Annotated[Path | None, Option(metavar="DIR", help="Also write the generated C here.")] = None,
    json: Json = False,
) -> None:
    """Optimize a model, and compile its loops into a library for ONNX Runtime."""
    options = _interface(outputs, pins, shapes) | _rewrites(skip, unroll, small, device)
    options |= {"target": target, "emit_source": emit_source}
    with _progress() as progress:
        result = onnxloop.compile(model, output, sample=sample, check=check, progress=progress, **options)
    _show(result, json)


@app.command()
def inspect(
    model: Model,
    outputs: Outputs = "",
    pins: Pins = None,
    shapes: Shapes = None,
    skip: Skip = "",
    unroll: Unroll = False,
    small: Small = False,
    device: Device = "cpu",
    portable: Annotated[bool, Option("--portable", help="Show what optimize does instead of compile.")] = False,
    json: Json = False,
) -> None:
    """Show each loop: what it carries, what is done to it, and what prevents more."""
    options = _interface(outputs, pins, shapes) | _rewrites(skip, unroll, small, device)
    with _progress() as progress:
        result = onnxloop.inspect(model, portable=portable, progress=progress, **options)
    _show(result, json)


@app.command()
def run(
    model: Model,
    library: Annotated[Path | None, Option(metavar="FILE", help="The kernel library to load.")] = None,
    against: Annotated[Path | None, Option(metavar="MODEL", help="Compare results and time with this model.")] = None,
    outputs: Outputs = "",
    pins: Pins = None,
    shapes: Shapes = None,
    sample: Sample = None,
    device: Annotated[
        str | None, Option(metavar="cpu|cuda", help="Where to run. By default on CUDA if it works, else on the CPU.")
    ] = None,
    as_is: Annotated[bool, Option("--as-is", help="Do not compile it. --library and --against imply this.")] = False,
    threads: Annotated[int, Option(metavar="N", help="ONNX Runtime's intra-op threads.")] = 1,
    json: Json = False,
) -> None:
    """Prepare a model for CUDA or the CPU and time it, or compare it with another."""
    options = _interface(outputs, pins, shapes)
    options |= {"sample": sample, "threads": threads, "device": device, "as_is": as_is}
    with _progress() as progress:
        result = onnxloop.run(model, library=library, against=against, progress=progress, **options)
    _show(result, json)
    if result.check and result.check.status == "differs":
        raise typer.Exit(1)


@app.command()
def wrap(
    model: Model,
    output: Output,
    sliced: Annotated[list[str], Option("--slice", metavar="A,B", help="Inputs that gain a leading time axis.")],
    states: Annotated[
        list[str] | None, Option("--state", metavar="IN=OUT", help="Feed an output to an input at the next step.")
    ] = None,
    outputs: Outputs = "",
    pins: Pins = None,
    shapes: Shapes = None,
    json: Json = False,
) -> None:
    """Turn a one-step model into a whole-sequence model."""
    state = _assignments("--state", [pair for text in states or () for pair in text.split(",")])
    _show(onnxloop.wrap(model, output, slice=",".join(sliced), state=state, **_interface(outputs, pins, shapes)), json)


@app.command()
def passes(json: Json = False) -> None:
    """List the passes that --skip can leave out."""
    from onnxloop.report import json_view, terminal

    (json_view if json else terminal).show_passes(onnxloop.list_passes())


def _interface(outputs: str, pins: list[str] | None, shapes: list[str] | None) -> dict[str, Any]:
    shape = {
        name: [int(dim) if dim.removeprefix("-").isdecimal() else dim for dim in map(str.strip, dims.split(","))]
        if dims
        else []
        for name, dims in _assignments("--shape", shapes or []).items()
    }
    return {"outputs": outputs, "set": _assignments("--set", pins or []), "shape": shape}


def _rewrites(skip: str, unroll: bool, small: bool, device: str) -> dict[str, Any]:
    return {"skip": skip, "unroll": unroll, "small": small, "device": device}


def _assignments(option: str, texts: list[str]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise OnnxloopError(f"{option}: expected NAME=VALUE, got {text!r}")
    return dict(text.split("=", 1) for text in texts)


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal, and a line for each stage in a log."""
    from rich.console import Console

    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("Reading") as status:
            yield status.update
    else:
        yield lambda stage: print(f"{stage}...", file=sys.stderr)


def _show(result: "Result", json: bool) -> None:
    from onnxloop.report import json_view, terminal

    (json_view if json else terminal).show(result)


def main() -> None:
    try:
        app(prog_name="onnxloop")
    except OnnxloopError as error:
        print(f"onnxloop: {error}", file=sys.stderr)
        sys.exit(1)
