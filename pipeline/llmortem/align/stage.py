"""Places every segment, publishes the small tables that follow from that, and marks the days that changed."""

import hashlib
from datetime import UTC, datetime, timedelta

import polars as pl

from llmortem.align import inventory
from llmortem.align.curves import DAY_US
from llmortem.align.id_matches import match_ids
from llmortem.align.lifecycles import server_runs
from llmortem.align.other_programs import split_other_programs
from llmortem.align.placing import place
from llmortem.align.rollouts import find_rollouts
from llmortem.align.settled import PLACED, SegmentIndex, recall
from llmortem.align.strays import split_strays
from llmortem.align.streams import DATA_KINDS, describe_segments
from llmortem.align.tokens import model_tokens
from llmortem.align.years import assign_years
from llmortem.lake.days import MARGIN
from llmortem.lake.manifest import Manifest
from llmortem.lake.staged import LIFECYCLE, PROOF_BYTES
from llmortem.lake.store import Lake
from llmortem.lake.tables import FILES, MODEL_TOKENS, REJECTS, ROLLOUT_RUNS, SERVER_RUNS, SOURCES
from llmortem.settings import Settings
from llmortem.times.instants import EPOCH

# Raising this has every lake placed again by its next run.
_VERSION = 3
MARGIN_US = MARGIN // timedelta(microseconds=1)
_LONGEST_END_RECORDS = 70
_PLACE = ["segment", "path", "server", "deployment", "shift_us"]


def alignment_key(manifest: Manifest, settings: Settings) -> str:
    text = settings.model_dump_json(include={"timezone", "servers"})
    return f"{_VERSION}/{manifest.segments}/{hashlib.blake2b(text.encode(), digest_size=6).hexdigest()}"


def align(lake: Lake, settings: Settings) -> dict[str, int]:
    """Returns the rows of each table that it published."""
    manifest = lake.manifest()
    if manifest.aligned == alignment_key(manifest, settings):
        return {}
    index, before = SegmentIndex(lake, manifest.segments), lake.read_staged(PLACED, manifest.placements)
    outline = index.outline()
    segments, others = split_other_programs(describe_segments(outline, manifest))
    segments, strays = split_strays(lake, segments, datetime.now(UTC))
    # The key's first and last part are this code's version and the settings.
    has_same_rules = (manifest.aligned or "").split("/")[::2] == alignment_key(manifest, settings).split("/")[::2]
    segments = recall(segments, before, index, may_settle=has_same_rules)
    segments = match_ids(lake, assign_years(segments, before, settings), before, index)
    lifecycle_segments = segments.filter(pl.col("kind") == "lifecycle")
    lifecycle = lake.read_staged(LIFECYCLE, *lifecycle_segments["file"].unique()).join(
        lifecycle_segments.select("segment"), on="segment"
    )
    everything = place(segments, lifecycle, before, index, manifest, settings)
    is_cut = pl.col("segment").is_in(_cut_ends(everything, manifest).implode())
    placed = everything.filter(~is_cut)
    records = lifecycle.join(placed.select(*_PLACE, "source", "stream"), on="segment").with_columns(
        at=pl.col("written_at").cast(pl.Int64) + pl.col("shift_us")
    )
    is_model_file = pl.col("kind") == "model_file"
    runs = server_runs(placed, records.filter(~is_model_file))
    sources = inventory.sources(placed, runs)
    undated_scrapes = sources.filter(pl.col("warning") == inventory.UNDATED_SCRAPE)
    tables = {
        FILES: inventory.files(manifest, dict(undated_scrapes.select("source", "warning").iter_rows()), strays, others),
        REJECTS: inventory.rejects(lake, manifest, outline, strays),
        SOURCES: sources,
        SERVER_RUNS: runs,
        ROLLOUT_RUNS: find_rollouts(runs, SOURCES.conform(sources)),
        MODEL_TOKENS: model_tokens(records.filter(is_model_file)),
    }
    # A cut end is remembered, so that it does not seem new each time, under a kind that no later stage reads.
    everything = everything.with_columns(kind=pl.when(is_cut).then(pl.lit("lifecycle")).otherwise("kind"))
    placements = PLACED.conform(
        everything.with_columns(
            pl.col("first_at", "last_at") + pl.col("shift_us"), is_dated=pl.col("clock") != "undated"
        )
    )
    manifest.finish_align(
        alignment_key(manifest, settings),
        placements=lake.stage(PLACED, placements),
        runs=lake.stage(SERVER_RUNS, runs),
        changed_days=_changed_days(before, placements, lake.read_staged(SERVER_RUNS, manifest.runs), runs),
    )
    lake.publish_tables(tables)
    lake.commit(manifest)
    lake.collect_garbage(manifest)
    return {table.name: rows.height for table, rows in tables.items()}


def _cut_ends(placed: pl.DataFrame, manifest: Manifest) -> pl.Series:
    """An earlier copy of a file that went on growing may end in half a record.

    Two servers' logs may begin alike too, so the longer file must have gone to the same server.
    """
    files = pl.DataFrame(
        [
            (s.id, s.head_hash, s.length, bool(s.offset or s.provisional_records < _LONGEST_END_RECORDS))
            for s in manifest.listed.sources.values()
            if s.can_move and s.head_bytes >= PROOF_BYTES and s.reader != "exposition"
        ],
        schema={"source": pl.String, "head": pl.String, "length": pl.Int64, "has_short_end": pl.Boolean},
        orient="row",
    ).filter(pl.col("head").is_duplicated())
    copies = placed.select("segment", "source", "server", "is_provisional", "last_at").join(files, on="source")
    is_longest = pl.col("length") == pl.col("length").max()
    is_covered = ~is_longest & (pl.col("last_at") <= pl.col("last_at").filter(is_longest).max())
    return copies.filter(is_covered.over("head", "server"), "has_short_end", "is_provisional")["segment"]


def _changed_days(
    before: pl.DataFrame, after: pl.DataFrame, runs_before: pl.DataFrame, runs_after: pl.DataFrame
) -> set[str]:
    def differing(one: pl.DataFrame, other: pl.DataFrame, on: list[str]) -> pl.DataFrame:
        return pl.concat([a.join(b, on=on, how="anti", nulls_equal=True) for a, b in ((one, other), (other, one))])

    is_data = pl.col("kind").is_in(DATA_KINDS)
    before, after = before.filter(is_data), after.filter(is_data)
    moved = differing(before, after, _PLACE).select("first_at", "last_at")
    # Rules read a run's settings on all of its days, and its end only where it ends.
    settings = [
        name
        for name in SERVER_RUNS.names
        if not name.startswith("end") and name not in ("last_seen_at", "path", "line")
    ]
    reset = differing(runs_before, runs_after, settings).select(first_at="started_at", last_at="last_seen_at")
    ends = differing(runs_before, runs_after, ["server", "ended_at", "end_reason"]).select(
        first_at="ended_at", last_at="ended_at"
    )
    changed = _days(pl.concat([moved, reset, ends.drop_nulls()]), MARGIN_US)
    days = changed & (_days(before, 0) | _days(after, 0))
    return {f"{EPOCH + timedelta(days=day):%F}" for day in days}


def _days(spans: pl.DataFrame, margin_us: int) -> set[int]:
    first, last = (pl.col(edge).cast(pl.Int64) for edge in ("first_at", "last_at"))
    edges = spans.select((first - margin_us) // DAY_US, (last + margin_us) // DAY_US).unique()
    return {day for begin, end in edges.iter_rows() for day in range(begin, end + 1)}
