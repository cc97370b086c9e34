import pytest

from llmortem.lake.tables import TABLES
from tests.docs.indexes import PAGES


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_index_is_current(path):
    assert path.read_text(encoding="utf-8") == PAGES[path](), "Run `python -m tests.docs.indexes`."


def test_every_column_is_described():
    assert [f"{t.name}.{column.name}" for t in TABLES.values() for column in t.columns if not column.description] == []
