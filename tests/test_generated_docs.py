import runpy
from pathlib import Path


def test_generated_pages_are_current():
    pages = runpy.run_path(str(Path(__file__).parents[1] / "docs/generate.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run python docs/generate.py"
