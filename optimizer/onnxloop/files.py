"""Reading models, and writing them so that no half-written file is ever seen and no input is lost."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto
from onnx.external_data_helper import load_external_data_for_tensor, set_external_data, uses_external_data

from onnxloop.errors import OnnxloopError, one_line
from onnxloop.protos import copy_of, fits_one_file, stored_tensors

FilePath = str | os.PathLike[str]

CONVERTER_GROUP = "onnxloop.converters"
# Shapes and axes stay in the model, where shape inference can read them.
SMALLEST_EXTERNAL_BYTES = 1024


@dataclass(frozen=True)
class Source:
    model: ModelProto
    path: Path | None = None
    data_files: frozenset[Path] = frozenset()


def read_model(model: FilePath | ModelProto, outputs: Sequence[str] = (), signature: str | None = None) -> Source:
    """The model with all of its data in memory."""
    if isinstance(model, ModelProto):
        if any(map(uses_external_data, stored_tensors(model))):
            raise OnnxloopError("the model's external data is not loaded: pass its path, or load it with onnx.load")
        return Source(model)
    path = Path(model)
    if path.suffix != ".onnx":  # it need not exist: some formats are named by a prefix
        for converter in entry_points(group=CONVERTER_GROUP):
            if (converted := converter.load()(path, outputs, signature)) is not None:
                return Source(converted, path)
    if not path.exists():
        raise OnnxloopError(f"{path} does not exist")
    return _read_onnx(path)


def _read_onnx(path: Path) -> Source:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, IsADirectoryError):
        model = ModelProto()
    except OSError as error:
        raise OnnxloopError(f"cannot read {path}: {error.strerror}") from error
    if not model.graph.output:
        raise OnnxloopError(f"{path} is not an ONNX model, and no installed converter reads it")
    data_files: set[Path] = set()
    for tensor in filter(uses_external_data, stored_tensors(model)):
        data_files.update(path.parent / entry.value for entry in tensor.external_data if entry.key == "location")
        try:
            load_external_data_for_tensor(tensor, str(path.parent))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise OnnxloopError(f"cannot read the external data of {path}: {one_line(error)}") from error
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return Source(model, path, frozenset(data_files))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise OnnxloopError(f"cannot read {path}: {error.strerror}") from error


def data_path(output: Path) -> Path:
    return output.with_name(output.name + ".data")


def library_path(output: Path, suffix: str) -> Path:
    return output.with_suffix(".kernels" + suffix)


def save_model(model: ModelProto, path: Path, external: bool = False) -> None:
    """Save to a new path, with the weights in a side file if asked or if protobuf cannot hold them."""
    if external or not fits_one_file(model):
        model = copy_of(model)
        data_path(path).touch()  # with the user's permissions; onnx would make it private
        for tensor in stored_tensors(model):
            if len(tensor.raw_data) >= SMALLEST_EXTERNAL_BYTES:
                set_external_data(tensor, data_path(path).name)
    onnx.save(model, path, format="protobuf")


def require_writable(output: Path, source: Source) -> None:
    if output.is_dir():
        raise OnnxloopError(f"the output {output} is a folder")
    for path in filter(Path.exists, (output, data_path(output))):
        if any(kept and path.samefile(kept) for kept in (source.path, *source.data_files)):
            raise OnnxloopError(f"writing {path} would overwrite the input: choose another output name")


def write_model(model: ModelProto, output: Path, source: Source, beside: Mapping[Path, bytes | None]) -> None:
    """Write the model and the files `beside` it; None removes what an earlier run left there."""
    require_writable(output, source)
    with _staging(output.parent) as stage:
        save_model(model, stage / output.name, external=bool(source.data_files))
        for path, content in beside.items():
            if content is None:
                path.unlink(missing_ok=True)
            else:
                (stage / path.name).write_bytes(content)
        # The model goes last: whoever sees it also sees what it needs.
        for staged in sorted(stage.iterdir(), key=lambda path: path.name == output.name):
            if staged.stat().st_size:
                staged.replace(output.parent / staged.name)


def write_texts(texts: Mapping[str, str], folder: Path) -> None:
    with _staging(folder) as stage:
        for name, text in texts.items():
            (stage / name).write_text(text, encoding="utf-8")
            (stage / name).replace(folder / name)


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """A scratch folder on the same file system, from which a rename is atomic."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".onnxloop-", dir=folder) as stage:
            yield Path(stage)
    except OSError as error:
        raise OnnxloopError(f"cannot write to {folder}: {error.strerror}") from error
