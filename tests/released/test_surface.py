"""What a release offered is still offered. Names may be added; the recorded lists never change."""

from pathlib import Path

import pytest

from tests.released.surface import names


@pytest.mark.parametrize("release", sorted(Path(__file__).parent.glob("*.txt")), ids=lambda path: path.stem)
def test_no_released_name_is_gone(release):
    assert sorted(set(release.read_text(encoding="utf-8").splitlines()) - names()) == []
