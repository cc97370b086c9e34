"""Brings a lake that an older release wrote up to this one. Reading never needs this; the first writer does it.

Every step may be repeated, and the manifest is replaced last, so the next run finishes an upgrade that was killed.
"""

from datetime import UTC, datetime

import polars as pl

from llmortem.lake.announcements import set_past
from llmortem.lake.catalog import export_catalog
from llmortem.lake.days import ROW_GROUP_ROWS, day_bounds
from llmortem.lake.manifest import FORMAT_VERSION, Manifest
from llmortem.lake.schema import Table
from llmortem.lake.staged import PLACEMENTS
from llmortem.lake.store import Lake, table_widths
from llmortem.lake.tables import INCIDENTS, REQUESTS, TABLES


def upgrade(lake: Lake, manifest: Manifest) -> None:
    widths = table_widths()
    changed = [TABLES[name] for name, width in widths.items() if width != manifest.table_widths.get(name, 0)]
    if not changed and manifest.format_version == FORMAT_VERSION:
        return
    if manifest.format_version == 1:
        _leave_past_unannounced(lake, manifest)
    for table in changed:
        _match_columns(lake, table)
    new_tables = [table for table in changed if table.name not in manifest.table_widths]
    if new_tables and manifest.format_version > 1:
        # A lake of format 1 is worked out again anyway, since its rules and models are older.
        manifest.publish_again(lake.days(REQUESTS))
        if any(table.is_daily for table in new_tables):
            manifest.mark(lake.days(REQUESTS))
    export_catalog(lake)
    manifest.format_version = FORMAT_VERSION
    manifest.table_widths |= {table.name: widths[table.name] for table in changed}
    lake.commit(manifest)


def _match_columns(lake: Lake, table: Table) -> None:
    """llmortem reads files with other columns, but other programs expect all of a table's files to agree."""
    for path in sorted(lake.published(table).parent.glob("*.parquet")):
        if lake.is_readable(path) and set(table.names) != set(pl.scan_parquet(path, glob=False).collect_schema()):
            rewritten = lake.scratch()
            table.scan([path]).sink_parquet(rewritten, compression_level=1, row_group_size=ROW_GROUP_ROWS)
            lake.publish(table, {path.stem: rewritten})


def _leave_past_unannounced(lake: Lake, manifest: Manifest) -> None:
    """Format 1 kept no record of its alerts, so all that it had finished with counts as announced.

    That is kept as a span for each server, and not as ids, because this release may find other incidents there.
    """
    columns = ("server", "deployment", "first_at", "last_at")
    seen = [PLACEMENTS.frame()]
    if manifest.placements and lake.is_readable(lake.staged(manifest.placements)):
        seen.append(lake.read_staged(PLACEMENTS, manifest.placements))
    if lake.is_readable(lake.published(INCIDENTS)):
        seen.append(lake.read(INCIDENTS).rename({"started_at": "first_at", "ended_at": "last_at"}))
    # Days that a killed run left unfinished were never announced, and a time in the future is a stray one.
    until = day_bounds(min(manifest.marked))[0] if manifest.marked else datetime.now(UTC)
    spans = (
        pl.concat(rows.select(columns) for rows in seen)
        .filter(pl.col("last_at") <= until)
        .unpivot(["server", "deployment"], index=["first_at", "last_at"], value_name="place")
        .drop_nulls("place")
        .group_by("place")
        .agg(pl.col("first_at").min(), pl.col("last_at").max())
    )
    set_past(lake, {place: (first, last) for place, first, last in spans.iter_rows()})
