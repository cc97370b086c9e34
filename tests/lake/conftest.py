import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def lake(tmp_path):
    """A lake as the first release wrote it."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "lake"
