"""Puts finished files in place by renames, so that none is ever seen half written or beside another model's files."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_HIDDEN = ".onnxloop-"


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A scratch folder on the same file system, from which a rename is atomic."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_HIDDEN, dir=folder, ignore_cleanup_errors=True) as stage:
        yield Path(stage)


def publish(stage: Path, folder: Path, main: str, companions: Sequence[str] = ()) -> None:
    """Move `main` and its companions from `stage` to `folder`, all or none. One that is not staged is removed.

    The earlier main file leaves first and the new one comes last, so whenever there is one, the companions are its own.
    """
    names = [main, *companions]
    new = [name for name in reversed(names) if (stage / name).exists()]
    old = [name for name in names if os.path.lexists(folder / name)]
    for name in new:
        with (stage / name).open("rb+") as stream:
            os.fsync(stream.fileno())  # some file systems only now report that they are full
    if {*old, *new} == {main}:
        (stage / main).replace(folder / main)
        return
    earlier = Path(tempfile.mkdtemp(prefix=f"{_HIDDEN}earlier-", dir=folder))  # outlives a failure to put them back
    moves = [(folder / name, earlier / name) for name in old] + [(stage / name, folder / name) for name in new]
    started = []
    try:
        for move in moves:
            started.append(move)
            _move(*move)
    finally:
        if (stage / main).exists():
            for source, target in reversed(started):
                if not os.path.lexists(source):
                    _move(target, source)
        shutil.rmtree(earlier, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    """The rename reaches the disk before the next one starts, so that a power cut cannot reorder them."""
    source.replace(target)
    with suppress(OSError):  # not every system can open a folder, or sync one
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
