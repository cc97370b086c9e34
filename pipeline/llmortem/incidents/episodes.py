"""Merges findings into incidents, and incidents on several replicas into groups."""

import hashlib

import polars as pl

from llmortem.catalog.model import CONFIDENCES
from llmortem.detect.request_findings import UNREACHABLE
from llmortem.incidents.crashes import FATAL
from llmortem.incidents.recurrence import Episode, first_episodes
from llmortem.incidents.spans import DAY, END, SECOND, START, clustered, opens_cluster, touching
from llmortem.settings import Thresholds

_SCOPE, _SYMPTOM = pl.col("scope"), pl.col("symptom")
_KEYS = ("place", "cause", "template")
# In sparse traffic, failures an hour apart may be next to each other, and nothing shows that the fault had gone.
_FEW_REQUESTS, _SPARSE_GAP_US = 50, 6 * 3600 * SECOND
_TOGETHER_S, _PAUSE_S = 60, 30
# A fault that was gone for this long counts as having happened again.
_RETURN_S = 600
_ERROR = pl.col("rule").filter(pl.col("is_root") & _SYMPTOM.is_in(["fault", "exception"])).first()
_ERROR_PLACE = (
    pl.col("parameters").filter(pl.col("is_root") & (_SYMPTOM == "exception")).first().str.json_path_match("$.function")
)


def number_episodes(findings: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    """Add `incident_id`, which is null for background."""
    rows = findings.filter(~pl.col("is_background"))
    is_placed = pl.col("server").is_not_null() | pl.col("is_claimed")
    placed, unplaced = rows.filter(is_placed), rows.filter(~is_placed)
    owner = touching(unplaced, clustered(placed, _TOGETHER_S), _TOGETHER_S, same_cause=True)
    rows = pl.concat([placed, unplaced.with_columns(place=pl.coalesce(owner, "place"))])
    rows = rows.with_columns(pl.col("template").fill_null("")).sort(*_KEYS, "start", "is_claimed", "id")
    is_crash = _SYMPTOM.is_in(FATAL)
    position = pl.when(_SCOPE == "request").then("position")
    is_sparse = (position - position.forward_fill().shift().over(_KEYS)).is_between(0, _FEW_REQUESTS)
    gap = (
        pl.when(pl.col("is_claimed") & (_SYMPTOM == "connection_refused")).then(_SPARSE_GAP_US)
        .when(is_crash).then(thresholds.crash_loop_gap_s * SECOND)
        .when(is_sparse).then(_SPARSE_GAP_US)
        .otherwise(thresholds.merge_gap_s * SECOND)
    )  # fmt: skip
    rows = rows.with_columns(episode=opens_cluster(gap, *_KEYS).cum_sum())
    # The consequences of a background failure are background too, and get no id.
    episodes = (
        rows.filter(~pl.col("is_claimed") | is_crash)
        .group_by(number="episode")
        .agg(
            pl.col(_KEYS).first(),
            START.min(),
            END.max(),
            pl.col("run", "deployment").first(),
            records=pl.col("weight").sum(),
            is_outage=(_SYMPTOM.is_in([*FATAL, "shutdown"]) | (pl.col("template") == UNREACHABLE)).any(),
            is_window=(_SCOPE == "window").any(),
            error=pl.concat_str(_ERROR, _ERROR_PLACE, separator=" ", ignore_nulls=True),
        )
        .sort("start", *_KEYS)
    )
    firsts = first_episodes([Episode(*row) for row in episodes.select(Episode._fields).iter_rows()])
    ids = {number: _digest(first.place, first.cause, first.template, first.start) for number, first in firsts.items()}
    rows = rows.with_columns(
        incident_id=pl.col("episode").replace_strict(ids, default=None, return_dtype=pl.String),
        opens_episode=pl.col("episode").is_first_distinct(),
    )
    return pl.concat([rows.drop("episode"), findings.filter("is_background")], how="diagonal_relaxed")


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=5).hexdigest()


def summarise(findings: pl.DataFrame, sources: pl.LazyFrame) -> pl.DataFrame:
    """One row per incident, with its times, counts and group."""
    is_own, is_request = ~pl.col("is_claimed"), _SCOPE == "request"
    # A queue lasts as long as its gauges say. An outage lasts until the last request that it failed.
    is_outage = _SYMPTOM.is_in([*FATAL, "shutdown"]).any()
    has_window = (is_own & (_SCOPE == "window") & (_SYMPTOM != "nan_count")).any()
    is_failed_line = (_SCOPE == "event") & _SYMPTOM.is_in(["http_error", "http_refusal"])
    weight = pl.col("weight")
    logged = pl.max_horizontal(weight.filter(is_failed_line).sum(), weight.filter(_SYMPTOM == "refusal").sum()).cast(
        pl.Int64
    )
    rank = pl.col("confidence").replace_strict(CONFIDENCES, range(len(CONFIDENCES)), return_dtype=pl.Int8)
    is_window = is_own & (_SCOPE == "window")
    pause = START - pl.when(is_window).then(END).cum_max().forward_fill().shift().over("incident_id")
    rows = findings.drop_nulls("incident_id").sort("start", "id")
    rows = rows.with_columns(
        is_new_stretch=is_window & (pause > _PAUSE_S * SECOND).fill_null(True),
        is_return=pl.col("opens_episode") & (END.cum_max().shift().over("incident_id") + _RETURN_S * SECOND < START),
    )
    incidents = rows.group_by("incident_id").agg(
        pl.col("place", "cause").first(),
        pl.col("deployment").drop_nulls().first(),
        is_dated=pl.col("is_dated").any(),
        run=pl.col("run").sort_by("is_claimed", maintain_order=True).drop_nulls().first(),
        confidence=pl.col("confidence").sort_by("is_claimed", rank).first(),
        start=pl.coalesce(START.filter(is_own).min(), START.min()),
        end=pl.when(has_window & ~is_outage).then(END.filter(is_own).max()).otherwise(END.max()),
        error=_ERROR,
        error_place=_ERROR_PLACE,
        wordings=pl.col("template").filter(is_own, pl.col("template") != "").n_unique(),
        failed=is_request.sum(),
        logged=logged,
        occurrences=pl.max_horizontal(
            pl.col("is_root").sum(), pl.col("is_new_stretch").sum(), pl.col("is_return").sum() + 1
        ),
    )
    incidents = incidents.with_columns(
        pl.col("place").fill_null("host"), deployment=pl.coalesce("deployment", "place", pl.lit("host"))
    )
    return _with_groups(incidents, sources)


def _with_groups(incidents: pl.DataFrame, sources: pl.LazyFrame) -> pl.DataFrame:
    # Replicas that die of different errors at one time have different problems.
    keys = ("deployment", "cause", "error", "error_place")
    incidents = incidents.sort(*keys, "start", "place")
    group = opens_cluster(_TOGETHER_S * SECOND, *keys).cum_sum()
    # Two incidents on one server are never in one group.
    incidents = incidents.with_columns(group=group).with_columns(nth=pl.int_range(pl.len()).over("group", "place"))
    incidents = incidents.with_columns(
        group_id=pl.col("incident_id").first().over("group", "nth"), replicas_hit=pl.len().over("group", "nth")
    )
    kind_on_server = pl.col("kind").filter((pl.col("server") == pl.col("place")).fill_null(True))
    # Pods that later replace these are no further replicas.
    at_its_start = pl.col("server").filter(pl.col("start_span") <= START)
    seen = (
        _covering(incidents, sources)
        .group_by("incident_id")
        .agg(replicas=at_its_start.drop_nulls().n_unique(), kinds=kind_on_server.unique())
    )
    incidents = incidents.join(seen, on="incident_id", how="left").with_columns(pl.col("kinds").fill_null([]))
    shows_requests = pl.col("kinds").list.contains("requests") | (pl.col("failed") + pl.col("logged") > 0)
    return incidents.with_columns(
        replicas=pl.max_horizontal("replicas", "replicas_hit"),
        affected_requests=pl.when(shows_requests).then(
            pl.when(pl.col("failed") > 0).then("failed").otherwise("logged")
        ),
    ).sort("start", "cause", "place")


def _covering(incidents: pl.DataFrame, sources: pl.LazyFrame) -> pl.DataFrame:
    """One row per incident, and server and kind of source of its deployment with data for that time.

    A server's files are first merged into spans, and the join is by day, so it does not grow with their product.
    """
    slack, keys = _TOGETHER_S * SECOND, ("deployment", "server", "kind")
    first, last = incidents.select(START.min().fill_null(0), END.max().fill_null(0)).row(0)
    spans = (
        sources.select(
            *keys, start=pl.col("first_at").cast(pl.Int64) - slack, end=pl.col("last_at").cast(pl.Int64) + slack
        )
        .filter(last >= START, first <= END)
        .sort(*keys, "start")
        .group_by(*keys, opens_cluster(0, *keys).cum_sum().alias("span"))
        .agg(START.min().clip(first), END.max().clip(None, last))
    )
    days = pl.int_ranges(START // DAY, END // DAY + 1).alias("day")
    by_day = incidents.lazy().select("incident_id", "deployment", "place", "start", "end", days).explode("day")
    pairs = by_day.join(spans.with_columns(days).explode("day"), on=["deployment", "day"], suffix="_span")
    return pairs.filter(pl.col("start_span") <= END, pl.col("end_span") >= START).collect()
