"""Engines for which Prometheus's `up` stayed at 0: whether each was stopped, died, or may have done either."""

from datetime import timedelta

import polars as pl

from llmortem.catalog.metrics import POD_SUFFIX, RUNNING
from llmortem.detect.exporter_records import label_of
from llmortem.detect.rules.terms import as_parameters, say
from llmortem.detect.run import with_runs

MAY_BE_STOPPED = "metrics cannot tell a stop from a death."
"""The end of the statement on an outage that looks the same as a scale-down. It wakes nobody."""

_AT, _VALUE, _MEANING, _SINCE = pl.col("sampled_at"), pl.col("value"), pl.col("meaning"), pl.col("started_at")
# Prometheus goes on scraping a pod that was told to stop until its grace period is over.
_DOWN = timedelta(minutes=5)
# No start, and no pod's last requests, should take longer than this.
_START = _LONGEST_GRACE = timedelta(minutes=30)
# Logs, discovery and kube-state-metrics are read apart from the pod, and may be this far from its scrapes.
_APART = timedelta(minutes=2)
# A pod is stopped this soon after its replacement is up, or after its traffic is taken away.
_HANDOVER = timedelta(minutes=10)
_LABEL = pl.col("labels").str.json_path_match
_TARGET, _POD = _LABEL("$.instance").alias("target"), _LABEL("$.pod").alias("pod")
_NAME = pl.coalesce(_POD, _TARGET).alias("name")
# Targets of one job, one deployment and one port are replicas of each other.
_KIND = pl.concat_str(
    _LABEL("$.job"), _LABEL("$.namespace"), _POD.str.replace(f"{POD_SUFFIX}$", ""), _TARGET.str.extract(r":\d+$", 0),
    separator=" ", ignore_nulls=True,
).alias("kind")  # fmt: skip
_HAS_SERVED, _WAS_BUSY = pl.col("first_seen_at") < _SINCE, pl.col("running") > 0
_HAS_LEFT, _IS_BRIEF = pl.col("has_left"), pl.col("length") < _LONGEST_GRACE
_STOPS = {
    "Kubernetes shows that its pod was deleted, or had finished.": pl.col("is_stopped"),
    "Its traffic was drained before it went down.": pl.col("is_drained") & ~pl.col("is_not_ready").fill_null(False),
    "A new replica came up, and then it left the targets.": pl.col("is_replaced") & _HAS_LEFT & _IS_BRIEF,
}
_SIGNS = {
    "Its pod is still there, and is not ready.": pl.col("is_not_ready"),
    "It had requests running, and its pod is still there.": _WAS_BUSY & _POD.is_not_null() & ~_IS_BRIEF,
    "Its log stops amid requests, with no shutdown.": _WAS_BUSY & pl.col("has_log_ended") & ~_HAS_LEFT,
    f"It had requests running. The {MAY_BE_STOPPED}": _WAS_BUSY,
    f"It had no requests, and the {MAY_BE_STOPPED}": pl.lit(True),
}


def lost_targets(samples: pl.LazyFrame, stats: pl.LazyFrame, runs: pl.DataFrame) -> pl.LazyFrame:
    """Outages of engines, and of like targets that never answered. A stop has a `reason` as its parameter."""
    ups = samples.filter(name="up")
    if ups.filter(_VALUE == 0).head(1).collect().is_empty():
        return pl.LazyFrame(schema={"started_at": ups.collect_schema()["sampled_at"]})
    outages = (
        ups.sort("sampled_at")
        .with_columns(
            stretch=_VALUE.rle_id().over("labels"),
            has_answered=(_VALUE > 0).any().over("labels"),
            has_left=_AT.max().over("labels") + _APART < _AT.max(),
        )
        .filter(_VALUE == 0)
        .group_by("labels", "stretch")
        .agg(
            pl.col("server", "path", "line", "has_answered", "has_left").first(), started_at=_AT.min(), until=_AT.max()
        )
        .with_columns(_TARGET, _KIND, _NAME, namespace=_LABEL("$.namespace"), length=pl.col("until") - _SINCE)
    )
    gauges = samples.filter(_MEANING == RUNNING)
    engines = (
        gauges.group_by("server", "labels")
        .agg(first_seen_at=_AT.min())
        .select("first_seen_at", _TARGET, _KIND, _NAME, engine="server")
        .collect()
    )
    own = engines.lazy().group_by("name", "target").agg(pl.col("first_seen_at", "engine").min())
    is_replica = pl.col("kind").is_in(engines["kind"].implode()) & ~pl.col("has_answered")
    is_lost = pl.when(_HAS_SERVED).then(pl.col("length") >= _DOWN).otherwise(is_replica & (pl.col("length") >= _START))
    lost = outages.join(own, on=["name", "target"], how="left").filter(is_lost).sort("started_at").collect().lazy()
    lost = _with_pod_states(_with_last_signs(lost, gauges, stats, engines), samples)
    reason, sign = (
        pl.coalesce(pl.when(holds).then(pl.lit(text)) for text, holds in tests.items()) for tests in (_STOPS, _SIGNS)
    )
    reason = pl.when(_HAS_SERVED).then(reason)
    # A run that ended in the log has its own account.
    return (
        with_runs(lost.with_columns(server=pl.coalesce("engine", "server")), runs, "started_at", "end_reason")
        .filter((pl.col("run_end_reason").fill_null("unknown") == "unknown") | ~_HAS_SERVED.fill_null(False))
        # A pair of Prometheus servers each have the series.
        .sort("started_at", "path", "line")
        .filter((pl.col("until").shift().over("name") < _SINCE).fill_null(True))
        .select(
            "server", "started_at", "path", "line", parameters=as_parameters({"reason": reason}),
            statement=pl.concat_str(
                say("{} stayed down for Prometheus.", "name"), pl.when(reason.is_null()).then(sign),
                separator=" ", ignore_nulls=True,
            ),
        )
    )  # fmt: skip


def _with_last_signs(
    lost: pl.LazyFrame, gauges: pl.LazyFrame, stats: pl.LazyFrame, engines: pl.DataFrame
) -> pl.LazyFrame:
    """Add what came just before: `running`, `is_drained`, `is_replaced`, and `has_log_ended`."""
    is_busy = pl.col("running") > 0
    # Thin traffic has idle moments by chance. This engine had none, until it had nothing else.
    was_steady = is_busy.rle_id().max() == 1
    loads = (
        lost.join(gauges.group_by("sampled_at", engine="server").agg(running=_VALUE.max()), on="engine")
        .filter(_AT.is_between(_SINCE - _HANDOVER, _SINCE))
        .sort("sampled_at")
        .group_by("labels", "stretch")
        .agg(pl.col("running").last(), is_drained=was_steady & ~is_busy.tail(2).any() & (is_busy.mean() >= 0.5))
    )
    # The data's own beginning is no start.
    newcomers = engines.filter(pl.col("first_seen_at") > pl.col("first_seen_at").min() + _APART).lazy()
    replaced = (
        lost.join(newcomers.select("kind", other="name", up_at="first_seen_at"), on="kind")
        .filter(pl.col("other") != pl.col("name"), pl.col("up_at").is_between(_SINCE - _HANDOVER, _SINCE))
        .group_by("labels", "stretch")
        .agg(is_replaced=pl.lit(True))
    )
    logged = (
        lost.join(stats.filter(source="log").select(engine="server", logged_at=_AT), on="engine")
        .filter(pl.col("logged_at").is_between(_SINCE - _APART, "until"))
        .group_by("labels", "stretch")
        .agg(has_log_ended=(pl.col("logged_at") <= _SINCE).all())
    )
    for facts in (loads, replaced, logged):
        lost = lost.join(facts, on=["labels", "stretch"], how="left", maintain_order="left")
    return lost


def _with_pod_states(lost: pl.LazyFrame, samples: pl.LazyFrame) -> pl.LazyFrame:
    """Add what kube-state-metrics says: whether the pod `is_stopped` as it goes down, or `is_not_ready` long after."""
    is_stop = (_MEANING == "pod_deletion_time") | (
        (_MEANING == "container_exit_reason") & (label_of("reason") == "Completed") & (_VALUE == 1)
    )
    is_not_ready = (_MEANING == "pod_ready") & (label_of("condition") == "true") & (_VALUE == 0)
    states = (
        samples.filter(_MEANING.is_in(["pod_deletion_time", "container_exit_reason", "pod_ready"]))
        .filter(is_stop | is_not_ready)
        .select(state_at=_AT, is_stop=is_stop, name=label_of("pod"), pod_namespace=label_of("namespace"))
    )
    since = pl.col("state_at") - _SINCE
    seen = (
        lost.join(states, on="name")
        .filter((pl.col("namespace") == pl.col("pod_namespace")).fill_null(True))
        .group_by("labels", "stretch")
        .agg(
            is_stopped=(pl.col("is_stop") & (since.abs() <= _APART)).any(),
            is_not_ready=(~pl.col("is_stop") & since.is_between(_APART, "length")).any(),
        )
    )
    return lost.join(seen, on=["labels", "stretch"], how="left", maintain_order="left")
