"""Where the bytes of a weight that stays on disk lie."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from onnx import TensorProto

from onnxloop.errors import OnnxloopError

# Marks an absolute path. onnx.checker does not look for such a location, and a loader cannot mistake it for a file.
ELSEWHERE = "#"
_CHUNK = 8 << 20


class Extent(NamedTuple):
    file: Path
    offset: int
    length: int

    def chunks(self) -> Iterator[bytes]:
        try:
            with self.file.open("rb") as stream:
                stream.seek(self.offset)
                for start in range(0, self.length, _CHUNK):
                    size = min(_CHUNK, self.length - start)
                    if len(chunk := stream.read(size)) < size:
                        raise OnnxloopError(f"the data file {self.file} changed while it was in use")
                    yield chunk
        except OSError as error:
            raise OnnxloopError(f"cannot read the data file {self.file}: {error.strerror}") from error


def extent_of(tensor: TensorProto) -> Extent:
    """Of a tensor that `attach_data` left on disk."""
    entries = entries_of(tensor)
    return Extent(Path(entries["location"].removeprefix(ELSEWHERE)), int(entries["offset"]), int(entries["length"]))


def entries_of(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}
