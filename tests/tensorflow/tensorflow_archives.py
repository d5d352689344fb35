"""What the two recording scripts share. It runs on Python 3.7 too, as TensorFlow 1 needs."""

import tarfile
from io import BytesIO
from pathlib import Path

import numpy as np

_random = np.random.default_rng(0)


def f32(*shape):
    return (_random.integers(-64, 65, shape) / 32).astype(np.float32)  # few bits, so that they compress


def i32(values):
    return np.array(values, np.int32)


def data_files(runs):
    """One file for each feed and its results."""
    files = {}
    for number, (feed, results) in enumerate(runs):
        stream = BytesIO()
        np.savez(stream, **{f"in:{k}": x for k, x in feed.items()}, **{f"out:{k}": y for k, y in results.items()})
        files[f"data{number}.npz"] = stream.getvalue()
    return files


def write_archive(name, recorded):
    """`recorded` has the files of each case."""
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz") as archive:
        for case, files in sorted(recorded.items()):
            for path, content in files.items():
                member = tarfile.TarInfo(f"{case}/{path}")
                member.size = len(content)
                archive.addfile(member, BytesIO(content))
