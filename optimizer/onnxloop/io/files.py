"""Reading models, and writing them so that no half-written file is ever seen and no input is lost."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto

from onnxloop.errors import OnnxloopError
from onnxloop.graph.protos import copy_of
from onnxloop.io import external
from onnxloop.io.damage import decode_text, has_undecoded_text
from onnxloop.io.foreign import refuse_other_formats, require_content
from onnxloop.io.limits import TOO_DEEP, require_within_limits
from onnxloop.io.publishing import publish, staging
from onnxloop.io.serializing import is_within_protobuf_limit, serialized

FilePath = str | os.PathLike[str]

CONVERTER_GROUP = "onnxloop.converters"
SCRATCH = "the folder for temporary files"


@dataclass(frozen=True)
class Source:
    model: ModelProto
    path: Path | None = None
    data_files: frozenset[Path] = frozenset()
    converted: bool = False
    files: frozenset[Path] = frozenset()  # the others that a converter says it read
    consumed: frozenset[str] = frozenset()  # the names given to `--set` that were the converter's own


def read_model(
    model: FilePath | ModelProto,
    outputs: Sequence[str] = (),
    signature: str | None = None,
    pins: Mapping[str, object] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
) -> Source:
    """The model with its data in memory, except what `external` leaves on disk. The options are for converters."""
    if isinstance(model, ModelProto):
        if external.on_disk(model):
            raise OnnxloopError("the model's external data is not loaded: pass its path, or load it with onnx.load")
        if has_undecoded_text(model):
            decode_text(model := copy_of(model))
        source = Source(model)
    else:
        with _reading(Path(model)):
            source = _read_path(Path(model), outputs, signature, pins or {}, shapes)
    require_within_limits(source.model)
    return source


def _read_path(path: Path, outputs: object, signature: object, pins: Mapping[str, object], shapes: object) -> Source:
    require_content(path)
    if path.suffix != ".onnx":  # it need not exist: some formats are named by a prefix
        from importlib.metadata import entry_points  # slow to import

        for converter in entry_points(group=CONVERTER_GROUP):
            if (found := converter.load()(path, outputs, signature, left := dict(pins), shapes)) is not None:
                source = found if isinstance(found, Source) else Source(found)
                return replace(source, path=path, converted=True, consumed=frozenset(pins).difference(left))
    if not path.exists():
        raise OnnxloopError(f"{path} does not exist")
    refuse_other_formats(path)
    decode_text(model := _parse(path))
    return Source(model, path, external.attach_data(model, path))


def _parse(path: Path) -> ModelProto:
    if path.is_dir():
        raise OnnxloopError(f"{path} is a folder, and no installed converter finds a model in it")
    if path.stat().st_size <= onnx.checker.MAXIMUM_PROTOBUF:
        data, model = path.read_bytes(), ModelProto()
        try:
            model.ParseFromString(data)
            if model.graph.output and model.opset_import:
                return model
        except DecodeError as error:
            if "depth" in str(error).lower():
                raise OnnxloopError(TOO_DEEP) from error
        if path.suffix == ".onnx" and data.startswith(b"\x08"):  # the IR version comes first
            raise OnnxloopError(f"{path} is not a whole ONNX model: it is truncated or damaged")
    raise OnnxloopError(f"{path} is not an ONNX model, and no installed converter reads it")


def read_bytes(path: Path) -> bytes:
    with _reading(path):
        return path.read_bytes()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OnnxloopError(f"cannot read {error.filename or path}: {error.strerror}") from error


def data_path(output: Path) -> Path:
    return output.with_name(output.name + ".data")


def library_path(output: Path, suffix: str) -> Path:
    return output.with_name(f"{output.name.removesuffix('.onnx')}.kernels{suffix}")


def save_model(model: ModelProto, path: Path, side_file: bool = False) -> None:
    """Save to a new path, with the weights in a side file if asked or if protobuf cannot hold them."""
    if side_file or not is_within_protobuf_limit(model):
        with data_path(path).open("wb") as stream:
            model = external.write_data(model, stream, data_path(path).name)
        if not external.on_disk(model):
            data_path(path).unlink()
    with path.open("wb") as stream:
        stream.writelines(serialized(model))


def save_to_run(model: ModelProto, path: Path, side_file: bool = False) -> Path | None:
    """Save for a session of our own. Weights on disk are not copied: their folder is returned instead."""
    folder = external.data_folder(model)
    save_model(external.relative_to(model, folder) if folder else model, path, side_file and not folder)
    return folder


def require_writable(output: Path, source: Source, beside: Sequence[Path] = ()) -> None:
    with writing_to(output.parent):
        if output.is_dir():
            raise OnnxloopError(f"the output {output} is a folder")
        for path in filter(Path.exists, (output, data_path(output), *beside)):
            if not path.is_file():
                raise OnnxloopError(f"cannot write {path}: it exists and is not a regular file")
            inputs = filter(Path.exists, filter(None, (source.path, *source.data_files, *source.files)))
            if any(map(path.samefile, inputs)) or (path == output and _may_be_converted(path, source)):
                raise OnnxloopError(f"writing {path} would overwrite the input: choose another output name")


def _may_be_converted(path: Path, source: Source) -> bool:
    """A converter need not tell which files it read, so all that lie near its source count, unless they are ONNX."""
    if not (source.converted and source.path) or path.suffix == ".onnx":
        return False
    folder = source.path if source.path.is_dir() else source.path.parent
    if not path.parent.resolve().is_relative_to(folder.resolve()):
        return False
    try:
        _parse(path)
    except OnnxloopError:
        return True
    return False


def write_model(model: ModelProto, output: Path, source: Source, beside: Mapping[Path, bytes | None]) -> list[Path]:
    """Write the model and the files `beside` it, all or none. None removes what an earlier run left there."""
    require_writable(output, source, list(beside))
    with writing_to(output.parent), staging(output.parent) as stage:
        save_model(model, stage / output.name, side_file=bool(source.data_files))
        for path, content in beside.items():
            if content is not None:
                (stage / path.name).write_bytes(content)
        written = [path for path in (output, data_path(output), *beside) if (stage / path.name).exists()]
        # Weights go with the model that is replaced. With no model there, they may be those of one that was renamed.
        data = [data_path(output)] if data_path(output) in written or output.exists() else []
        publish(stage, output.parent, output.name, [path.name for path in (*data, *beside)])
    return written


def write_texts(texts: Mapping[str, str], folder: Path) -> None:
    with writing_to(folder), staging(folder) as stage:
        for name, text in texts.items():
            (stage / name).write_text(text, encoding="utf-8")
        for name in texts:
            publish(stage, folder, name)


@contextmanager
def writing_to(place: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OnnxloopError(f"cannot write to {place}: {error.strerror}") from error
