"""What a release's user docs show is still offered. A name leaves only with an upgrade step in CHANGELOG.md."""

from pathlib import Path

import pytest

from tests.released.surface import names


@pytest.mark.parametrize("release", sorted(Path(__file__).parent.glob("*.txt")), ids=lambda path: path.stem)
def test_no_released_name_is_gone(release):
    assert sorted(set(release.read_text(encoding="utf-8").splitlines()) - names()) == []
