import shutil
import tarfile
from pathlib import Path

import pytest
from decoder_support import ARCHIVE, FOLDER


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    if FOLDER:
        return Path(FOLDER)
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("exports"), filter="data")
    return folder


@pytest.fixture
def copied(exports, tmp_path):
    """An export that the test may change."""
    return lambda name: shutil.copytree(exports / name, tmp_path / name)
