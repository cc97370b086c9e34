"""The account of what was read: `files`, `rejects` and `sources`."""

import polars as pl

from llmortem.align.curves import MINUTE_US
from llmortem.align.strays import is_counted, scan_places
from llmortem.align.streams import DATA_KINDS
from llmortem.lake.manifest import Manifest
from llmortem.lake.staged import REJECTED
from llmortem.lake.store import Lake
from llmortem.lake.tables import FILES
from llmortem.text.origins import SHARED

_APART_US = 10 * MINUTE_US
UNDATED_SCRAPE = (
    "It has no time, so it took the file's date. Put the time in its name, or print `date` before each scrape."
)
_APART = (
    "Its times do not overlap this server's other sources, so they cannot be correlated. If they were recorded "
    "together, set `timezone` (and `year`) under [[servers]] in llmortem.toml."
)
_OTHER = "the log of another program's pod"
_SOME_OTHERS = "Lines of other programs' pods were left out."
_NO_GAUGES = (
    "This server prints no stats lines, which vLLM switches off with several API servers, as under data parallelism. "
    "Crashes and HTTP errors are seen; queues, a full KV cache, hangs and slowdowns are not. Add its /metrics."
)
_SHARED = (
    f"Several servers wrote it, and some lines do not say which. Those are under `{SHARED}`, and give no gauges or "
    "latency. Collect it with `kubectl logs --prefix`."
)
_GUESSED = "Its zone was chosen only to make it overlap the other sources. Set `timezone` in llmortem.toml to be sure."


def files(manifest: Manifest, warnings: dict[str, str], strays: pl.DataFrame, others: pl.DataFrame) -> pl.DataFrame:
    """`others` are the segments of other programs' logs."""
    left_out = dict(others.filter(is_counted()).group_by("source").agg(pl.col("rows").sum()).iter_rows())
    set_aside = dict(strays.filter(is_counted()).group_by("source").agg(pl.col("rows").sum()).iter_rows())
    rows = []
    for entry in (entry for file in manifest.listed.files.values() for entry in file.entries):
        row = {
            "path": entry.path,
            "status": entry.status,
            "reason": entry.reason,
            "size_bytes": entry.size_bytes,
            "records": 0,
            "rejected": 0,
        }
        if source := manifest.listed.sources.get(entry.source or ""):
            row["format"] = source.format or source.reader
            if source.current_path == entry.path:
                row["records"] = source.records + source.provisional_records - set_aside.get(source.id, 0)
                row["rejected"] = source.rejected + source.provisional_rejected + set_aside.get(source.id, 0)
                row["reason"] = " ".join(filter(None, [*source.notes, warnings.get(source.id)])) or None
                if source.id in left_out:
                    row["records"] = max(source.records + source.provisional_records - left_out[source.id], 0)
                    row |= {"reason": _SOME_OTHERS} if row["records"] else {"status": "skipped", "reason": _OTHER}
            else:
                row["reason"] = f"The same data as {source.current_path}."
        rows.append(row)
    return FILES.frame(rows).sort("path")


def rejects(lake: Lake, manifest: Manifest, segments: pl.DataFrame, strays: pl.DataFrame) -> pl.DataFrame:
    rejected = segments.filter(pl.col("kind") == "rejects")
    paths = {id_: manifest.listed.sources[id_].path for id_ in rejected["source"].unique()}
    rows = lake.read_staged(REJECTED, *rejected["file"].unique()).join(
        rejected.select("segment", "source"), on="segment"
    )
    unread = rows.select(pl.col("source").replace(paths).alias("path"), "line", "reason")
    return pl.concat([unread, _set_aside(lake, strays.filter(is_counted()))]).sort("path", "line")


def _set_aside(lake: Lake, strays: pl.DataFrame) -> pl.DataFrame:
    at = pl.col("written_at").dt
    written = pl.when(pl.col("clock") == "yearless").then(at.to_string("%m-%d %T")).otherwise(at.to_string("%F %T"))
    reason = pl.format("its time, {}, is far from the rest of its source, so it was set aside", written)
    return scan_places(lake, strays).select("path", "line", reason=reason).collect()


def sources(placed: pl.DataFrame, runs: pl.DataFrame) -> pl.DataFrame:
    """From segments with their server and `shift_us`. The result also has each row's `source`."""
    first, last = (pl.col(edge) + pl.col("shift_us") for edge in ("first_at", "last_at"))
    is_log = pl.col("kind") == "logs"
    # A paste may hold a launch command and a response, and no log record.
    is_part_of_log = (pl.col("role") == "log") & ~is_log & is_log.any().over("source")
    rows = (
        placed.filter(pl.col("kind").is_in(DATA_KINDS) & ~is_part_of_log)
        .sort(last)
        .group_by("source", "path", "server", "deployment", "kind")
        .agg(
            pl.col("clock_basis", "year_basis").last(),
            first_at=first.min(),
            last_at=last.max(),
            records=pl.col("rows").sum(),
            utc_offset_s=pl.col("offset_us").last() // 1_000_000,
            is_engine=pl.col("is_engine").any(),
            role=pl.col("server_role").first(),
        )
    )
    is_dated = pl.col("clock_basis") != "file_date"
    spans = (
        rows.filter(is_dated, "is_engine")
        .group_by("server", "kind")
        .agg(begin=pl.col("first_at").min(), end=pl.col("last_at").max())
    )
    is_near = (pl.col("begin") <= pl.col("end_other") + _APART_US) & (
        pl.col("end") >= pl.col("begin_other") - _APART_US
    )
    pairs = spans.join(spans, on="server", suffix="_other").filter(pl.col("kind") != pl.col("kind_other"))
    apart = pairs.group_by("server", "kind").agg(is_apart=~is_near.any())
    is_parallel = pl.col("args").str.contains(r'"(?:data_parallel_size|api_server_count)": (?:[2-9]|\d\d)')
    gauged = placed.filter("has_load")["server"].unique().implode()
    blind = runs.filter(is_parallel, pl.col("ready_at").is_not_null(), ~pl.col("server").is_in(gauged))["server"]
    warning = (
        pl.when(~is_dated & (pl.col("kind") == "samples")).then(pl.lit(UNDATED_SCRAPE))
        .when(pl.col("server").str.contains(SHARED, literal=True)).then(pl.lit(_SHARED))
        .when(is_dated & pl.col("is_apart")).then(pl.lit(_APART))
        .when(pl.col("clock_basis") == "overlap").then(pl.lit(_GUESSED))
        .when((pl.col("kind") == "logs") & pl.col("server").is_in(blind.implode())).then(pl.lit(_NO_GAUGES))
    )  # fmt: skip
    return (
        rows.join(apart, on=["server", "kind"], how="left").with_columns(warning=warning).sort("path", "server", "kind")
    )
