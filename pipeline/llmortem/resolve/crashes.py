"""The first error explains those after it: each chain of fatal errors gets one cause."""

from typing import Any

import numpy as np
import polars as pl

from llmortem.catalog import CAUSES
from llmortem.resolve.spans import END, SECOND, SPAN_SCHEMA, START, opens_cluster
from llmortem.settings import Thresholds

FATAL = ["outside_proof", "fault", "loss", "exception", "death"]
_SYMPTOM = pl.col("symptom")
# A kill is noticed a few seconds late, and `Application startup complete` borrows an earlier line's time.
_NOTICE_US, _READY_US = 5 * SECOND, 15 * SECOND
_AFTERMATH_US = 60 * SECOND
_ZONE_STEP_US, _FARTHEST_ZONE_US = 1800 * SECOND, 14 * 3600 * SECOND


def explain_crashes(
    findings: pl.DataFrame, runs: pl.DataFrame, thresholds: Thresholds
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The findings with each chain under its cause, and the spans in which a server was down or failing."""
    is_fatal = (pl.col("scope") == "event") & _SYMPTOM.is_in(FATAL)
    fatal, rest = findings.filter(is_fatal), findings.filter(~is_fatal)
    fatal = _share_host_records(fatal).sort("place", "start", "path", "line")
    is_new_run = (pl.col("run") != pl.col("run").shift()).fill_null(False)
    fatal = fatal.with_columns(chain=(opens_cluster(thresholds.crash_chain_s * SECOND, "place") | is_new_run).cum_sum())
    stalls = rest.filter(_SYMPTOM == "frozen", ~pl.col("needs_support"))
    refusals = rest.filter(_SYMPTOM == "connection_refused")
    chains, spans = [], []
    for chain in fatal.partition_by("chain"):
        records = chain.to_dicts()
        root = _root(records)
        if root is None:
            continue
        start = min(row["start"] for row in records if row is root or not row["needs_support"])
        end = max(row["end"] for row in records)
        hangs = stalls.filter(pl.col("place") == root["place"], start > START, start - _READY_US <= END)["start"]
        # A kill at the end of a hang is a liveness probe's, or an operator's.
        is_kill = root["cause"] == CAUSES.blamed_for("death")
        cause = CAUSES.blamed_for("frozen") if is_kill and len(hangs) else root["cause"]
        is_root = (pl.col("id") == root["id"]) & (pl.col("cause") == cause)
        is_own = (pl.col("cause") == cause) & ((_SYMPTOM != "death") | is_root)
        chains.append(
            chain.with_columns(
                is_claimed=~is_own, is_root=is_root, cause=pl.lit(cause), needs_support=False, template=None
            )
        )
        if root["run_end_reason"] in ("crash", "startup_failure") or root["symptom"] == "outside_proof":
            until = _down_until(root, end, runs, refusals, thresholds)
        else:
            until = max(end + _AFTERMATH_US, _end_of_crippled_run(root, runs))
        spans.append((root["place"], root["deployment"], cause, min([start, *hangs]) - _NOTICE_US, until))
    explained = pl.concat([rest, *(chain.drop("chain") for chain in chains)], how="vertical_relaxed")
    return explained, pl.DataFrame(spans, schema=SPAN_SCHEMA, orient="row")


def _share_host_records(fatal: pl.DataFrame) -> pl.DataFrame:
    """A host's record with no time, another zone or no single server joins the death that it most likely explains."""
    is_loose = _SYMPTOM == "outside_proof"
    deaths = fatal.filter(~is_loose & pl.col("server").is_not_null()).sort("start")
    rows = fatal.filter(is_loose).to_dicts()
    for row in rows:
        candidates = deaths if row["server"] is None else deaths.filter(pl.col("place") == row["place"])
        apart = (START - row["start"]).abs()
        together = candidates.filter(apart <= _AFTERMATH_US) if row["is_dated"] else candidates.clear()
        if row["server"] is not None and not together.is_empty():
            continue
        kills = candidates.filter(_SYMPTOM.is_in(["loss", "death"]).all().over("place", "run"))
        if row["is_dated"]:
            kills = kills.filter(
                apart <= _FARTHEST_ZONE_US, (apart + _AFTERMATH_US) % _ZONE_STEP_US <= 2 * _AFTERMATH_US
            )
        explained = kills if together.is_empty() else together
        if not explained.is_empty():
            row["confidence"] = "likely" if together.is_empty() else row["confidence"]
            death = explained.row(-1, named=True)
            row |= {
                key: death[key]
                for key in ("server", "deployment", "place", "run", "run_end_reason", "is_dated", "start", "end")
            }
    return pl.concat([fatal.filter(~is_loose), pl.DataFrame(rows, schema=fatal.schema)])


def _is_named(row: dict[str, Any]) -> bool:
    """Whether the record's own words name its cause, as against its frames or the type of its exception."""
    signature = CAUSES.signature(row["rule"])
    return signature.tier in ("root", "specific") if signature else row["symptom"] not in ("exception", "death")


def _root(chain: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The record that names the cause. None if the chain is only hints, such as the kill of another program."""
    firm = [row for row in chain if not row["needs_support"]]
    if not firm:
        return None
    # A hint counts when the server failed with it, or at any time during a start that failed.
    near = [
        row
        for row in chain
        if not row["needs_support"]
        or abs(row["start"] - firm[0]["start"]) <= _AFTERMATH_US
        or row["run_end_reason"] == "startup_failure"
    ]
    errors = [row for row in firm if row["symptom"] in ("fault", "exception")]
    proofs = [row for row in near if row["symptom"] == "outside_proof" and not (row["needs_support"] and errors)]
    if proofs:
        return min(proofs, key=lambda row: row["needs_support"])
    if errors and _is_named(errors[0]):
        return errors[0]
    named = [row for row in near if row["symptom"] == "fault" and _is_named(row)]
    losses = sorted((row for row in near if row["symptom"] == "loss"), key=lambda row: row["needs_support"])
    if errors and not _follows_a_loss(errors[0], chain):
        # A warning before a vague error, or another rank's error beside it, may say what it does not.
        at_once = [row for row in named if row["start"] <= errors[0]["start"] + _NOTICE_US]
        return (at_once or errors)[0]
    # A rank's own error may surface long after the others have noticed its loss.
    first_loss = [row for row in losses if _explains_loss(row, losses[0])]
    return (named or first_loss or losses or errors or sorted(firm, key=_says_least))[0]


def _explains_loss(row: dict[str, Any], first: dict[str, Any]) -> bool:
    """Whether a record says more about the first report of a loss: the signal behind a death, or the same in detail."""
    is_related = first["cause"] in (row["cause"], CAUSES.blamed_for("death"))
    return is_related and row["start"] <= first["start"] + _NOTICE_US and _is_named(row)


def _says_least(row: dict[str, Any]) -> bool:
    return CAUSES[row["cause"]].is_unexplained


def _follows_a_loss(error: dict[str, Any], chain: list[dict[str, Any]]) -> bool:
    """A process that dies of an exception may be missed in the second before its traceback is printed."""
    missed_in_that_second = (error["start"], CAUSES.blamed_for("death"))
    earlier = chain[: chain.index(error)]
    return any(
        row["symptom"] == "loss" and not row["needs_support"] and (row["start"], row["cause"]) != missed_in_that_second
        for row in earlier
    )


def _end_of_crippled_run(row: dict[str, Any], runs: pl.DataFrame) -> int:
    """A server that came up without something it needs fails for as long as it runs. 0 for any other record."""
    run = runs.filter(
        pl.col("server") == row["place"],
        pl.col("start") == pl.lit(row["run"], pl.Int64),
        pl.col("ready") > row["start"],
    )
    return 0 if run.is_empty() else int(run["last_seen_at"].cast(pl.Int64)[0])


def _down_until(
    row: dict[str, Any], last: int, runs: pl.DataFrame, refusals: pl.DataFrame, thresholds: Thresholds
) -> int:
    """When the server next came up. If the logs do not show it, for as long as connections are refused."""
    later = runs.filter(pl.col("server") == row["place"], pl.col("start") > row["start"])
    if later["ready"].count():
        # A start that fails has a chain of its own.
        following = later.row(0, named=True)
        return int(following["ready"] + _READY_US if following["ready"] else following["start"])
    gap = int(thresholds.crash_loop_gap_s * SECOND)
    refused = refusals.filter(pl.col("place").is_in([row["place"], row["deployment"]]), pl.col("start") > last)
    times = np.concatenate([[last], np.sort(refused["start"].to_numpy())])
    breaks = np.flatnonzero(np.diff(times) > gap)
    return max(int(times[breaks[0] if len(breaks) else -1]), last) + _AFTERMATH_US


def shutdowns(findings: pl.DataFrame, runs: pl.DataFrame, thresholds: Thresholds) -> tuple[pl.DataFrame, pl.DataFrame]:
    """A finding for each orderly stop, which counts only if requests fall in its span; and those spans."""
    refusals = findings.filter(_SYMPTOM == "connection_refused")
    rows, spans = [], []
    for run in runs.filter(pl.col("end_reason") == "shutdown").iter_rows(named=True):
        at = run["end"]
        row = {
            "scope": "event",
            "cause": CAUSES.blamed_for("shutdown"),
            "symptom": "shutdown",
            "confidence": "confirmed",
            "server": run["server"],
            "place": run["server"],
            "deployment": run["deployment"],
            "start": at,
            "end": at,
            "is_dated": True,
            "needs_support": True,
            "is_claimed": False,
            "is_root": True,
            "weight": 1.0,
            "run": run["start"],
            "statement": "the server was told to stop, and began an orderly shutdown",
            "path": run["end_path"],
            "line": run["end_line"],
        }
        rows.append(row)
        until = _down_until(row, at, runs, refusals, thresholds)
        spans.append((row["place"], row["deployment"], row["cause"], at - _NOTICE_US // 2, until))
    return pl.DataFrame(rows, schema=findings.schema), pl.DataFrame(spans, schema=SPAN_SCHEMA, orient="row")
