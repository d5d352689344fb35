import shlex
import sys

import onnx
import pytest

from onnxloop import cli
from outer_support import running_sum


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds model.onnx; gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "160")
    onnx.save(running_sum(), "model.onnx")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["onnxloop", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
