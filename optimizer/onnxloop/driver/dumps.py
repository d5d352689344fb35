"""`--dump-ir`: the IR after each step, a file each, for whoever debugs a pass."""

import re
from collections.abc import Callable
from itertools import count
from pathlib import Path

from onnxloop.io.files import write_texts


def dumper(folder: Path) -> Callable[[str, Callable[[], str]], None]:
    """Each file is written at once, so that the last one is there when the next step raises."""
    numbers = count()

    def dump(step: str, text: Callable[[], str]) -> None:
        write_texts({f"{next(numbers):03}-{re.sub(r'[^A-Za-z0-9_]+', '-', step)}.txt": text()}, folder)

    return dump
