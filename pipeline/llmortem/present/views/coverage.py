"""What `run` prints after the summary: what was read, what was not, and what the data cannot show."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from llmortem.lake import tables as t
from llmortem.lake.days import MARGIN, day_bounds
from llmortem.lake.staged import PLACEMENTS, SEGMENTS
from llmortem.lake.store import Lake
from llmortem.present.views.document import Block, Item, cited
from llmortem.present.views.rows import SLACK, rows_of, span_of
from llmortem.present.views.standing import counted, first_of_each, outcomes_in, quoted
from llmortem.text.words import count

_MOST_LISTED = 10
# A file that is still being written may end in half a record.
_MOST_REJECTED_SHARE = 0.01
# A copy of another file has no records of its own.
_IS_EMPTY = (pl.col("records") == 0) & ~pl.col("reason").str.starts_with("The same data as").fill_null(False)
_CLOCKS = {
    "request_ids": "by shared request ids",
    "curves": "by matching load curves",
    "process_start": "by the process's start time",
    "setting": "as set",
    "overlap": "a guess",
}
_BLIND_SPOTS = {
    "requests": "No response bodies: empty, garbled and looping answers have HTTP 200, and are not logged. To see "
    "them, add a gateway's trace, or put `llmortem record` in front of a replica.",
    "logs": "No server log: crashes, launch flags and grammar errors cannot be seen.",
    "samples": "No Prometheus metrics: latency percentiles, preemptions and the length of a stall cannot be seen.",
}


def unread_files(lake: Lake, paths: list[str]) -> int:
    """How many of these files gave nothing, lost many records, or came too late. Hidden files were not asked for."""
    is_hidden = pl.col("path").str.contains(r"/\.[^/]*$") & (pl.col("status") == "skipped")
    has_lost_many = pl.col("rejected") > pl.max_horizontal(1, _MOST_REJECTED_SHARE * pl.col("records"))
    files = lake.read(t.FILES).filter(pl.col("path").is_in(paths), ~is_hidden)
    unread = files.filter((pl.col("status") != "read") | _IS_EMPTY | has_lost_many)
    return len({*unread["path"], *too_late(lake, paths)})


def too_late(lake: Lake, paths: list[str]) -> dict[str, int]:
    """How many records of each of these files arrived for days that `prune` had closed. Nothing diagnoses those."""
    manifest = lake.manifest()
    if manifest.pruned_before is None:
        return {}
    # Pruning clears the `file` of every segment that is this old.
    is_old = pl.col("last_at") < day_bounds(manifest.pruned_before)[0] - MARGIN
    old = lake.scan_staged(PLACEMENTS, manifest.placements).filter(pl.col("path").is_in(paths), is_old)
    unpruned = lake.scan_staged(SEGMENTS, manifest.segments).drop_nulls("file").select("segment", "rows")
    late = old.filter(pl.col("kind").is_in(["logs", "samples", "requests", "spans"])).join(unpruned, on="segment")
    return dict(late.group_by("path").agg(pl.col("rows").sum()).sort("path").collect().iter_rows())


def file_outcomes(lake: Lake, paths: list[str], sources: pl.DataFrame, *, names_tables: bool) -> list[Block]:
    """What became of these files. With `names_tables`, a list that is cut short says where the rest is."""
    files = lake.read(t.FILES).filter(pl.col("path").is_in(paths))
    is_read = pl.col("status") == "read"
    read = (
        files.filter(is_read, ~_IS_EMPTY)
        .group_by("format")
        .agg(pl.col("path").min(), pl.col("records").sum(), files=pl.len())
        .sort("path")
    )
    is_empty = is_read & _IS_EMPTY & (pl.col("rejected") == 0)
    holds_nothing = pl.format("It was recognised as {}, but holds no record that llmortem uses.", "format")
    empty = files.filter(is_empty).with_columns(status=pl.lit("empty"), reason=pl.coalesce("reason", holds_nothing))
    reasons = (
        pl.concat([files.filter(~is_read).sort("status", "path"), empty.sort("path")])
        .group_by("status", "reason", maintain_order=True)
        .agg(pl.all().first(), pl.len())
    )
    unread = [item for row in reasons.iter_rows(named=True) for item in _why_unread(row)]
    for path, records in too_late(lake, paths).items():
        text = f"{count(records, 'record')} for days that were pruned. `llmortem triage` diagnoses the file alone."
        unread.append(Item(text, "too old", cited({"path": path})))
    rejects = lake.read(t.REJECTS).filter(pl.col("path").is_in([*paths, *sources["path"]]))
    for row in rejects.group_by("path", maintain_order=True).agg(pl.all().first(), pl.len()).iter_rows(named=True):
        unread.append(Item(f"{count(row['len'], 'record')}; the first: {row['reason']}", "rejected", cited(row)))
    blocks = [
        Block(
            "Read",
            [
                Item(
                    f"{count(row['records'], 'record')} from {cited(row)}"
                    + (f" and {count(row['files'] - 1, 'more file')}" if row["files"] > 1 else ""),
                    row["format"],
                )
                for row in read.iter_rows(named=True)
            ],
        ),
        Block("Not read", _shortened(unread, " in the `files` and `rejects` tables" * names_tables), "warning"),
        Block(
            "Warnings",
            _shortened(
                list(_warnings(lake, files.filter(is_read, ~is_empty), sources)),
                " in the `files`, `sources` and `checks` tables" * names_tables,
            ),
            "warning",
        ),
    ]
    return [block for block in blocks if block.items]


def _shortened(items: list[Item], where: str) -> list[Item]:
    return (
        items
        if len(items) <= _MOST_LISTED
        else [*items[:_MOST_LISTED], Item(f"There are {len(items) - _MOST_LISTED} more{where}.", "")]
    )


def _warnings(lake: Lake, files: pl.DataFrame, sources: pl.DataFrame) -> Iterator[Item]:
    failed = lake.read(t.CHECKS).filter(~pl.col("passed"), pl.col("path").is_in(files["path"].implode()))
    offset, basis = pl.col("utc_offset_s"), pl.col("clock_basis")
    zones = sources.filter((offset != 0) & ~basis.is_in(["setting", "assumed_utc"])).select(
        "path",
        text=pl.format(
            "Its times were read as UTC{}{} h, {}.",
            pl.when(offset > 0).then(pl.lit("+")).otherwise(pl.lit("")),
            (offset / 3600).cast(pl.String).str.strip_suffix(".0"),
            basis.replace(_CLOCKS),
        ),
    )
    assumed = sources.filter(basis == "assumed_utc").select(
        "path",
        text=pl.lit(
            "This file's times have no zone, and are read as UTC. If they are not, set `timezone` in llmortem.toml."
        ),
    )
    said = (
        pl.concat(
            [
                files.select("path", text="reason"),
                sources.select("path", text="warning"),
                zones,
                assumed,
                failed.select(
                    "path", text=pl.format("The check {}.{} failed. {}", "table_name", "check_name", "detail")
                ),
            ]
        )
        .drop_nulls()
        .unique(maintain_order=True)
    )
    for row in said.group_by("text", maintain_order=True).agg(pl.col("path").first(), pl.len()).iter_rows(named=True):
        yield Item(row["text"], source=_first_and_more(row))


def _first_and_more(files: dict[str, Any]) -> str:
    return f"{cited(files)}" + (f" and {files['len'] - 1} more" if files["len"] > 1 else "")


def harmless_errors(lake: Lake, covered: pl.DataFrame, *, names_tables: bool) -> list[Block]:
    """The failures on these sources' servers, in their time, that need no action. One line per reason."""
    harmless = outcomes_in(lake, covered).filter(pl.col("outcome") == "harmless")
    items = []
    for row in first_of_each(harmless, "kind", "reason").iter_rows(named=True):
        times = f" ({row['records']:,} times)" * (row["records"] > 1)
        what = quoted(row["message"]) + times if row["kind"] == "logged_error" else counted(row["kind"], row["records"])
        items.append(Item(f"{what}: {row['reason']}", source=cited(row)))
    where = " in the `outcomes` table" * names_tables
    return [Block("Errors judged harmless", _shortened(items, where))] if items else []


def blind_spots(lake: Lake, sources: pl.DataFrame) -> list[Block]:
    items = list(_missing_kinds(lake, sources))
    return [Block("Not covered", items)] if items else []


def _missing_kinds(lake: Lake, sources: pl.DataFrame) -> Iterator[Item]:
    """Sources that the lake got in earlier runs count too, and so do answers that a server logged."""
    if sources.is_empty():
        return
    first, last = span_of(sources)
    is_then = (pl.col("first_at") <= last + SLACK) & (pl.col("last_at") >= first - SLACK)
    earlier = lake.read(t.SOURCES).filter(is_then, pl.col("deployment").is_in(sources["deployment"].implode()))
    kinds = {*earlier["kind"], *sources["kind"]}
    has_answers = (pl.col("answers_seen") > 0) & pl.col("started_at").is_between(first - SLACK, last)
    if not rows_of(lake, t.TIMELINE, has_answers, during=(first, last)).head(1).collect().is_empty():
        kinds.add("requests")
    yield from (Item(text) for kind, text in _BLIND_SPOTS.items() if kind not in kinds)


def closing(lake: Lake, report: Path | None) -> Block:
    items = [Item(cited({"path": lake.root}), "Lake"), *([Item(cited({"path": report}), "Report")] if report else [])]
    return Block("Written", items)


def _why_unread(file: dict[str, Any]) -> list[Item]:
    """A reason's further lines are settings to copy."""
    reason, _, settings = (file["reason"] or "").partition("\n")
    return [
        Item(reason, file["status"], _first_and_more(file)),
        *([Item(settings, "", kind="verbatim")] if settings else []),
    ]
