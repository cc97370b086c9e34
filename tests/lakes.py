"""Lakes for tests: the pipeline's stages without Dagster around them, and the command as a user runs it."""

import subprocess
import sys
from pathlib import Path

from llmortem.batch import open_batch
from llmortem.lake.catalog import open_views
from llmortem.lake.store import Lake
from llmortem.lake.tables import TABLES
from llmortem.settings import Settings

CAPTURE = Path(__file__).parent.parent / "data"
# These say where rows came from, which depends on how the data was cut into files.
ABOUT_FILES = ("files", "rejects", "sources", "checks")
PROVENANCE = ("records", "path", "line", "span_path", "span_line", "end_path", "end_line")


def analyse(lake, *paths, settings=None):
    """Run every stage but the quality checks and the report, and return a function that queries the lake."""
    with open_batch(Lake(Path(lake)), settings or Settings(), [str(path) for path in paths]) as batch:
        batch.ingest()
        batch.find_incidents()
    return lambda sql: query(lake, sql)


def query(lake, sql):
    with open_views(Lake(Path(lake)), only_for=sql) as connection:
        return [tuple(row) for row in connection.execute(sql).fetchall()]


def contents(lake):
    """Every table's sorted rows, but for paths, line numbers and former ids."""
    tables = {}
    for name, table in TABLES.items():
        if name not in (*ABOUT_FILES, "replaced_incidents"):
            rows = Lake(Path(lake)).scan(table, published=True).drop(PROVENANCE, strict=False).collect()
            tables[name] = rows.sort(rows.columns)
    return tables


def assert_same_contents(lake, other, but=()):
    from polars.testing import assert_frame_equal

    expected = contents(other)
    for name, rows in contents(lake).items():
        try:
            if name not in but:
                assert_frame_equal(rows, expected[name])
        except AssertionError as error:
            raise AssertionError(f"{name} differs: {error}") from None


def command(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "llmortem", *map(str, arguments)], capture_output=True, text=True, **options
    )
