import pytest

from tests.lake.old_lakes import FIRST


@pytest.fixture
def lake(tmp_path):
    return FIRST.unpack(tmp_path)
