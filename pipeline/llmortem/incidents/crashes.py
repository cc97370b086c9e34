"""The first error explains those after it: each chain of fatal errors gets one cause."""

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.catalog.reading import message_pattern
from llmortem.incidents.downtime import AFTERMATH_US, READY_US, Downtime
from llmortem.incidents.rows import Finding, RunRow, rows_as, rows_by
from llmortem.incidents.spans import SECOND, SPAN_SCHEMA, START, opens_cluster
from llmortem.settings import Thresholds

FATAL = ["outside_proof", "fault", "loss", "exception", "death"]
_SYMPTOM, _CONFIDENCE = pl.col("symptom"), pl.col("confidence")
# A kill is noticed a few seconds late.
_NOTICE_US = 5 * SECOND
_NEXT_LINES = 3
_ROOT_COLUMNS = (
    "chain", "id", "place", "deployment", "cause", "symptom", "rule", "needs_support",
    "start", "end", "run", "run_end_reason",
)  # fmt: skip
_ZONE_STEP_US, _FARTHEST_ZONE_US = 1800 * SECOND, 14 * 3600 * SECOND


def explain_crashes(
    findings: pl.DataFrame, runs: pl.DataFrame, thresholds: Thresholds
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The findings with each chain under its cause, and the spans in which a server was down or failing."""
    is_fatal = (pl.col("scope") == "event") & _SYMPTOM.is_in(FATAL)
    fatal, rest = findings.filter(is_fatal), findings.filter(~is_fatal)
    fatal = _share_host_records(fatal).sort("place", "start", "path", "line")
    is_new_run = (pl.col("run") != pl.col("run").shift()).fill_null(False)
    # Native code prints no times, so its lines borrow that of a record which may be long past.
    is_next_line = (pl.col("path") == pl.col("path").shift()) & (pl.col("place") == pl.col("place").shift())
    is_next_line &= (pl.col("line").diff().is_between(1, _NEXT_LINES)) & (_SYMPTOM.shift() == "loss")
    is_later = opens_cluster(thresholds.crash_chain_s * SECOND, "place") & ~is_next_line.fill_null(False)
    fatal = fatal.with_columns(chain=(is_later | is_new_run).cum_sum())
    stalls = rest.filter(_SYMPTOM == "frozen", ~pl.col("needs_support")).select("place", "start", "end")
    stalls_by_place, downtime = stalls.rows_by_key("place"), Downtime(runs, rest, thresholds)
    roots, spans = [], []
    for chain, records in rows_by(fatal.select(_ROOT_COLUMNS), "chain", Finding).items():
        root = _root(records)
        if root is None:
            continue
        start = min(row["start"] for row in records if row is root or not row["needs_support"])
        end = max(row["end"] for row in records)
        hangs = [since for since, until in stalls_by_place.get(root["place"], ()) if since < start <= until + READY_US]
        # A kill at the end of a hang is a liveness probe's, or an operator's.
        cause = CAUSES.blamed_for("frozen") if hangs and root["cause"] == CAUSES.blamed_for("death") else root["cause"]
        cause = _cause_of_fatal_request(root, rest) or cause
        roots.append((chain, root["id"], cause, _is_contested(root, records)))
        if root["run_end_reason"] in ("crash", "startup_failure") or root["symptom"] == "outside_proof":
            until = downtime.until(root["place"], root["deployment"], root["start"], end)
        else:
            until = max(end + AFTERMATH_US, downtime.end_of_crippled_run(root["place"], root["run"], root["start"]))
        spans.append((root["place"], root["deployment"], cause, min([start, *hangs]) - _NOTICE_US, until))
    schema = pl.Schema(
        {"chain": fatal.schema["chain"], "root_id": pl.Int64(), "root_cause": pl.String(), "is_contested": pl.Boolean()}
    )
    has_the_cause = pl.col("cause") == pl.col("root_cause")
    is_root = has_the_cause & (pl.col("id") == pl.col("root_id"))
    chains = fatal.join(
        pl.DataFrame(roots, schema=schema, orient="row"), on="chain", maintain_order="left"
    ).with_columns(
        is_claimed=~(has_the_cause & ((_SYMPTOM != "death") | is_root)),
        is_root=is_root,
        cause="root_cause",
        confidence=pl.when("is_contested").then(_CONFIDENCE.replace("confirmed", "likely")).otherwise(_CONFIDENCE),
        needs_support=False,
        template=None,
    )
    rest = _with_word_of_death(rest, chains.filter("is_root"))
    explained = pl.concat([rest, chains.select(rest.columns)], how="vertical_relaxed")
    return explained, pl.DataFrame(spans, schema=SPAN_SCHEMA, orient="row")


def _with_word_of_death(findings: pl.DataFrame, crashes: pl.DataFrame) -> pl.DataFrame:
    """A pasted response that says the engine is gone belongs to the server's last crash, or is the only sign of one."""
    statement, is_undated = pl.col("statement"), (pl.col("scope") == "request") & ~pl.col("is_dated")
    is_word = pl.when(is_undated).then(statement).str.contains(message_pattern("engine_is_gone")).fill_null(False)
    if (words := findings.filter(is_word)).is_empty():
        return findings
    cause = CAUSES.blamed_for("engine_gone")
    last = crashes.sort("start").unique("place", keep="last").select("place", "cause", "start", "end", "run")
    has_crash = pl.col("cause_right").is_not_null()
    words = words.join(last, on="place", how="left", maintain_order="left").with_columns(
        *(pl.coalesce(f"{name}_right", name).alias(name) for name in ("start", "end", "run")),
        cause=pl.coalesce("cause_right", pl.lit(cause)), is_claimed=has_crash, template=None,
        symptom=pl.lit("server_error"), confidence=pl.lit("suspected"), rule=pl.lit(f"{cause}.described"),
    )  # fmt: skip
    # Its reporter saw only a request that failed.
    is_refuted = pl.col("path").is_in(words["path"].implode()) & pl.col("rule").str.ends_with(".described")
    is_refuted &= pl.col("cause").is_in(CAUSES.having("needs_live_server"))
    others = findings.filter(~is_word & ~is_refuted.fill_null(False))
    return pl.concat([others, words.select(findings.columns)], how="vertical_relaxed")


def _share_host_records(fatal: pl.DataFrame) -> pl.DataFrame:
    """A host's record with no time, another zone or no single server joins the death that it most likely explains."""
    is_loose = _SYMPTOM == "outside_proof"
    deaths = fatal.filter(~is_loose & pl.col("server").is_not_null()).sort("start")
    rows = fatal.filter(is_loose).to_dicts()
    for row in rows:
        candidates = deaths if row["server"] is None else deaths.filter(pl.col("place") == row["place"])
        apart = (START - row["start"]).abs()
        together = candidates.filter(apart <= AFTERMATH_US) if row["is_dated"] else candidates.clear()
        if row["server"] is not None and not together.is_empty():
            continue
        kills = candidates.filter(_SYMPTOM.is_in(["loss", "death"]).all().over("place", "run"))
        if row["is_dated"]:
            kills = kills.filter(apart <= _FARTHEST_ZONE_US, (apart + AFTERMATH_US) % _ZONE_STEP_US <= 2 * AFTERMATH_US)
        explained = kills if together.is_empty() else together
        if not explained.is_empty():
            row["confidence"] = "likely" if together.is_empty() else row["confidence"]
            death = explained.row(-1, named=True)
            row |= {
                key: death[key]
                for key in ("server", "deployment", "place", "run", "run_end_reason", "is_dated", "start", "end")
            }
    return pl.concat([fatal.filter(~is_loose), pl.DataFrame(rows, schema=fatal.schema)])


def _is_named(row: Finding) -> bool:
    """Whether the record's own words name its cause, as against its frames or the type of its exception."""
    signature = CAUSES.signature(row["rule"])
    return signature.tier in ("root", "specific") if signature else row["symptom"] not in ("exception", "death")


def _cause_of_fatal_request(root: Finding, others: pl.DataFrame) -> str | None:
    if not (signature := CAUSES.signature(root["rule"])) or not signature.follows_a_request:
        return None
    is_just_before = START.is_between(root["start"] - _NOTICE_US, root["start"])
    causes = others.filter(is_just_before, place=root["place"], symptom="refusal")["cause"]
    return next((cause for cause in causes if CAUSES[cause].needs_live_server), None)


def _is_contested(root: Finding, chain: list[Finding]) -> bool:
    """Whether an error that no other can bring about names another cause, as in a paste of two attempts."""
    is_own = (row for row in chain if row["symptom"] == "fault" and not row["needs_support"])
    causes = {
        row["cause"] for row in is_own if (signature := CAUSES.signature(row["rule"])) and signature.tier == "root"
    }
    return bool(causes) and root["cause"] not in causes and root["symptom"] == "fault"


def _root(chain: list[Finding]) -> Finding | None:
    """The record that names the cause. None if the chain holds only weak signs, such as the kill of another program."""
    firm = [row for row in chain if not row["needs_support"]]
    if not firm:
        return None
    # A weak sign counts if it comes with the failure, or at any time during a start that failed.
    near = [
        row
        for row in chain
        if not row["needs_support"]
        or abs(row["start"] - firm[0]["start"]) <= AFTERMATH_US
        or row["run_end_reason"] == "startup_failure"
    ]
    errors = [row for row in firm if row["symptom"] in ("fault", "exception")]
    proofs = [row for row in near if row["symptom"] == "outside_proof" and not (row["needs_support"] and errors)]
    if errors and _is_named(errors[0]):
        # A cause comes before its effect, so what happened long after an error does not explain it.
        proofs = [row for row in proofs if row["start"] <= errors[0]["start"] + AFTERMATH_US]
    if proofs:
        return min(proofs, key=lambda row: row["needs_support"])
    if errors and _is_named(errors[0]):
        return errors[0]
    named = [row for row in near if row["symptom"] == "fault" and _is_named(row)]
    losses = sorted((row for row in near if row["symptom"] == "loss"), key=lambda row: row["needs_support"])
    if errors and not _follows_a_loss(errors[0], chain):
        # A vague error takes the cause that a warning before it, or another rank's error beside it, names.
        at_once = [row for row in named if row["start"] <= errors[0]["start"] + _NOTICE_US]
        return (at_once or errors)[0]
    # A rank's own error may surface long after the others have noticed its loss.
    first_loss = [row for row in losses if _explains_loss(row, losses[0])]
    return (named or first_loss or losses or errors or sorted(firm, key=_is_unexplained))[0]


def _explains_loss(row: Finding, first: Finding) -> bool:
    """Whether a record says more about the first report of a loss: the signal behind a death, or the same in detail."""
    is_related = first["cause"] in (row["cause"], CAUSES.blamed_for("death"))
    return is_related and row["start"] <= first["start"] + _NOTICE_US and _is_named(row)


def _is_unexplained(row: Finding) -> bool:
    return CAUSES[row["cause"]].is_unexplained


def _follows_a_loss(error: Finding, chain: list[Finding]) -> bool:
    """Whether a process was reported lost before this error. A report in the same second may be of this very error."""
    missed_in_that_second = (error["start"], CAUSES.blamed_for("death"))
    earlier = chain[: chain.index(error)]
    return any(
        row["symptom"] == "loss" and not row["needs_support"] and (row["start"], row["cause"]) != missed_in_that_second
        for row in earlier
    )


def shutdowns(
    findings: pl.DataFrame, ended: pl.DataFrame, runs: pl.DataFrame, thresholds: Thresholds
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """A finding for each orderly stop of the `ended` runs, and the spans in which they were down.

    A stop counts only if requests fail in its span.
    """
    downtime = Downtime(runs, findings, thresholds)
    cause, rows, spans = CAUSES.blamed_for("shutdown"), [], []
    for run in rows_as(ended.filter(pl.col("end_reason") == "shutdown"), RunRow):
        at = run["end"] or run["last_seen"]
        row = {
            "scope": "event",
            "cause": cause,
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
        until = downtime.until(run["server"], run["deployment"], at, at)
        spans.append((run["server"], run["deployment"], cause, at - _NOTICE_US // 2, until))
    return pl.DataFrame(rows, schema=findings.schema), pl.DataFrame(spans, schema=SPAN_SCHEMA, orient="row")
