"""Removes from a lake the secrets and text that this release, under the present `store_text`, would not store.

It covers what a rebuild does not make again from staged data: the staged files themselves, what is kept of pruned
days, and old reports. Each file is replaced whole, and scrubbing twice changes nothing, so a kill does no harm.
"""

import shutil
from pathlib import Path

import polars as pl

from llmortem.lake.schema import Table
from llmortem.lake.staged import FINDINGS, SEGMENTS, STAGED
from llmortem.lake.store import Lake
from llmortem.lake.tables import FAILURE_FACTORS, LOG_EVENTS, RUN_CHANGES
from llmortem.present.render.scrub import scrub_json, scrub_report
from llmortem.readers.logs.privacy import (
    END_OF_REQUEST,
    safe_messages,
    without_fragments,
    without_logged_text,
    without_printed_requests,
)
from llmortem.readers.traces.features import EXCERPT_HEAD, EXCERPT_TAIL
from llmortem.settings import Settings
from llmortem.text.redact import (
    MASK,
    NAME_COLUMNS,
    excerpts,
    without_request_values,
    without_secret_names,
    without_secret_values,
    without_secrets,
    without_stop_text,
    without_user_text,
)

_ECHOING_COLUMNS = ("error", "statement", "reason")
_OTHER_TEXT_COLUMNS = ("prompt", "excerpt", "labels", "address", "origin", "template", "condition")


def scrub(lake: Lake, settings: Settings) -> int:
    """Returns how many files it changed. The caller holds the writer's lock, and rebuilds afterwards."""
    keeps_text, keeps_answers = settings.store_text == "all", settings.store_text != "none"
    changed = _scrub_staged(lake, settings)
    manifest = lake.manifest()
    kept = [
        *((FINDINGS, path) for path in (lake.root / "findings").glob("*.parquet")),
        *((LOG_EVENTS, lake.published(LOG_EVENTS, day)) for day in lake.days(LOG_EVENTS) if manifest.is_pruned(day)),
        *((table, lake.published(table)) for table in (RUN_CHANGES, FAILURE_FACTORS)),
    ]
    for table, path in kept:
        if path.exists() and (rows := _scrubbed(table, path, settings)) is not None:
            lake.install(lake.write(table, rows), path)
            changed += 1
    for path in (lake.root / "reports").glob("*"):
        if text := scrub_report(path, lambda texts: _safe_text(texts, keeps_text), keeps_answers=keeps_answers):
            temporary = lake.scratch(path.suffix)
            temporary.write_text(text, encoding="utf-8")
            lake.install(temporary, path)
            changed += 1
    if changed:
        # The catalog's links would keep the old tables for an hour. The rebuild makes new ones.
        shutil.rmtree(lake.root / "versions", ignore_errors=True)
    return changed


def _scrub_staged(lake: Lake, settings: Settings) -> int:
    keeps_text = settings.store_text == "all"
    manifest, renamed = lake.manifest(), {}
    for name, table_name in list(manifest.staged.items()):
        table = STAGED[table_name]
        if table_name != "samples" and (rows := _scrubbed(table, lake.staged(name), settings)) is not None:
            renamed[name] = lake.stage(table, rows)
            manifest.staged[renamed[name]] = manifest.staged.pop(name)
    if not renamed:
        return 0
    segments = lake.read_staged(SEGMENTS, manifest.segments).with_columns(pl.col("file").replace(renamed))
    ids = segments["sample_ids"].explode().struct.field("request_id").drop_nulls()
    aliases = dict(zip(ids, without_secret_names(ids), strict=True))
    sample = pl.element().struct.with_fields(pl.field("request_id").replace(aliases))
    segments = _scrubbed_columns(segments, keeps_text).with_columns(pl.col("sample_ids").list.eval(sample))
    manifest.segments = lake.stage(SEGMENTS, segments)
    lake.commit(manifest)
    lake.collect_garbage(manifest)
    return len(renamed)


def _scrubbed(table: Table, path: Path, settings: Settings) -> pl.DataFrame | None:
    """A file's rows, if scrubbing changes any."""
    before = table.scan([path]).collect()
    if before.is_empty():
        return None
    keeps_text = settings.store_text == "all"
    rows = _scrubbed_columns(before, keeps_text)
    if "excerpt" in rows.columns and not keeps_text:
        rows = _with_less_text(rows, settings)
    if table is RUN_CHANGES:
        rows = rows.with_columns(_safe_setting(rows, name) for name in ("failing_value", "clean_value"))
    if "message" in rows.columns:
        rows = _scrubbed_messages(rows, keeps_text)
    return None if rows.equals(before) else rows


def _with_less_text(requests: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    nothing = pl.lit(None, pl.String)
    shorter = excerpts(requests["excerpt"], EXCERPT_HEAD, EXCERPT_TAIL)
    return requests.with_columns(
        prompt=nothing,
        stop_string=without_stop_text(pl.col("stop_string")),
        excerpt=nothing if settings.store_text == "none" else shorter,
        error=without_request_values(requests["error"]),
    )


def _safe_setting(changes: pl.DataFrame, name: str) -> pl.Series:
    pairs = changes.select("setting", name).iter_rows()
    return pl.Series(name, [without_secret_values(value, setting) for setting, value in pairs], dtype=pl.String)


def _safe_text(texts: pl.Series, keeps_text: bool) -> pl.Series:
    if not keeps_text:
        masked = without_user_text(texts.str.replace(f"^[^{{\\[]*(?:{END_OF_REQUEST}).*", MASK))
        # Where a message was masked to its end already, what follows the mask is our own sentence.
        is_masked = (texts.str.starts_with(pl.lit(masked)) & (masked != MASK)).fill_null(False)
        texts = texts.zip_with(is_masked, masked)
        # A finding or a report quotes an error without the logger and frames that say what it is about.
        texts = without_printed_requests(texts)
    return without_secrets(texts)


def _scrubbed_columns(rows: pl.DataFrame, keeps_text: bool) -> pl.DataFrame:
    texts = {name for name, dtype in rows.schema.items() if dtype == pl.String}
    return rows.with_columns(
        *(without_secret_names(rows[name]) for name in NAME_COLUMNS if name in texts),
        *(_safe_text(rows[name], keeps_text) for name in _ECHOING_COLUMNS if name in texts),
        *(without_secrets(rows[name]) for name in _OTHER_TEXT_COLUMNS if name in texts),
        *(_scrubbed_parameters(rows[name], keeps_text) for name in ("parameters",) if name in texts),
    )


def _scrubbed_parameters(objects: pl.Series, keeps_text: bool) -> pl.Series:
    def scrubbed(text: str) -> str:
        return scrub_json(text, lambda texts: _safe_text(texts, keeps_text))

    suspects = objects.filter(_safe_text(objects, keeps_text) != objects).unique()
    return objects.replace({text: scrubbed(text) for text in suspects})


def _scrubbed_messages(records: pl.DataFrame, keeps_text: bool) -> pl.DataFrame:
    columns = records.columns
    # Lifecycle rows have no level or logger, and hold no fragments.
    if "level" not in columns:
        records = records.with_columns(level=pl.lit(None, pl.String), logger=pl.lit(None, pl.String))
    elif not keeps_text:
        records = without_fragments(records)
    parts = []
    for (kind,), part in records.with_row_index().partition_by("kind", as_dict=True).items():
        messages = safe_messages(part, str(kind), keeps_text=keeps_text)
        if kind in ("request_received", "response", "request_details"):
            messages = without_secrets(messages if keeps_text else without_logged_text(part, str(kind)))
        parts.append(part.with_columns(messages))
    return pl.concat(parts).sort("index").select(columns)
