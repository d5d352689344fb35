"""The docs' examples run as written. Those of one page share a folder and their Python names."""

from importlib.util import find_spec

import pytest
from doc_examples import ROOT, blocks_of, furnish, shell

from onnxloop.cli.table import OPTIONS

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


def runnable(page):
    return [block for block in blocks_of(page) if block.language in ("sh", "python") and not is_left_out(block.marker)]


def is_left_out(marker):
    if marker.startswith("needs: "):
        return not find_spec(marker.removeprefix("needs: "))
    return marker.startswith(("not run: ", "run by "))


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)))
def test_examples_run(page, tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    names = {}
    for marker, language, code in runnable(page):
        if marker.startswith("first: "):
            shell(marker.removeprefix("first: "), tmp_path)
        if language == "sh":
            assert "pip install" not in code, "mark a block that installs something as not run"
            shell(code, tmp_path)
        else:
            exec(compile(code, page, "exec"), names)


def test_the_reference_has_every_option():
    text = (ROOT / "docs/commands.md").read_text()
    flags = ["--no-check" if name == "check" else f"--{name.replace('_', '-')}" for name in OPTIONS]
    assert [flag for flag in flags if f"{flag} " not in text and f"{flag}`" not in text] == []
