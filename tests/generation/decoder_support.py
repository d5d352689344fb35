"""The tiny decoders that record_decoders.py exported, and what transformers generated from them."""

import json
import os
import tarfile
from pathlib import Path

import numpy as np

ARCHIVE = Path(__file__).with_name("decoders.tar.xz")
FOLDER = os.environ.get("ONNXLOOP_DECODERS")  # a new recording: every setting is then tried on every architecture


def recorded():
    """The content of each export's cases.json."""
    if FOLDER:
        return {path.parent.name: json.loads(path.read_text()) for path in sorted(Path(FOLDER).glob("*/cases.json"))}
    with tarfile.open(ARCHIVE) as archive:
        found = (member for member in archive if member.name.endswith("/cases.json"))
        return {member.name.split("/")[0]: json.load(archive.extractfile(member)) for member in found}


RECORDED = recorded()


def runs_of(name, case):
    """Each feed, with the sequences that it must give."""
    for feed, run in zip(RECORDED[name]["feeds"], RECORDED[name]["cases"][case]["runs"], strict=True):
        arrays = {key: np.array(x) for key, x in (feed | {"uniform": run.get("uniform")}).items() if x is not None}
        yield {key: np.float32(x) if x.dtype.kind == "f" else x for key, x in arrays.items()}, run["sequences"]


def settings_of(name, case):
    return RECORDED[name]["cases"][case]["set"]
