"""Counts a consequence under its cause: a timeout during a stall belongs to the stall, and is no incident."""

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.catalog.symptoms import DROPPED, UNSERVED
from llmortem.incidents.spans import END, SECOND, START, clustered, opens_cluster, touching

_CAUSE, _SYMPTOM, _SCOPE = pl.col("cause"), pl.col("symptom"), pl.col("scope")
_IS_FIRM = ~pl.col("needs_support") & ~pl.col("is_claimed")
# What a dying server shows besides its failed requests.
_FALLOUT = ["logged_error", "frozen", "backlog", "decode_collapse"]
# Gauges are read every 10 or 15 s, so a window's edges are that uncertain.
_READING_S = 15
_NEIGHBOUR_S = 60
_AT_ONCE_S = 2
# An idle server's access lines, and a printed exception, only borrow the time of a record near them.
_BORROWED_TIME_S = 600
_SEVERAL = 3
_SAYS_NOTHING = r"(?i)^(?:unreachable|server_error|internal server error\.?)$"


def _has_no_cause() -> pl.Expr:
    return _CAUSE.is_in(CAUSES.having("is_unexplained"))


def _claim(findings: pl.DataFrame, is_open: pl.Expr, spans: pl.DataFrame, cause: str, slack_s: float) -> pl.DataFrame:
    """Count under the cause those findings for which `is_open` holds and that overlap one of its spans."""
    is_open = is_open & ~pl.col("is_claimed") & ((cause != _CAUSE) | pl.col("needs_support"))
    rows = findings.filter(is_open)
    if rows.is_empty() or spans.is_empty():
        return findings
    owner = pl.lit(touching(rows, spans, slack_s))
    is_taken = owner.is_not_null()
    rows = rows.with_columns(
        cause=pl.when(is_taken).then(pl.lit(cause)).otherwise(_CAUSE),
        place=pl.coalesce(owner, "place"),
        is_claimed=is_taken,
        needs_support=pl.col("needs_support") & ~is_taken,
        template=pl.when(~is_taken).then("template"),
    )
    return pl.concat([findings.filter(~is_open.fill_null(False)), rows])


def claim_for_outages(findings: pl.DataFrame, outages: pl.DataFrame) -> pl.DataFrame:
    """Requests that failed while a server was down, and what it logged meanwhile, follow from its going down."""
    orderly_stop = CAUSES.blamed_for("shutdown")
    for (cause,), spans in outages.sort(orderly_stop == _CAUSE, "start").partition_by("cause", as_dict=True).items():
        is_dropped = _SYMPTOM.is_in([*DROPPED, *_FALLOUT])
        # A window that began well before the outage is a fault of its own.
        began_in_it = pl.lit(touching(findings.with_columns(end=START), spans, _READING_S)).is_not_null()
        findings = findings.with_columns(is_open=is_dropped & ((_SCOPE != "window") | began_in_it))
        findings = _claim(findings, pl.col("is_open"), spans, str(cause), 0).drop("is_open")
        if cause != orderly_stop:
            # A line without a time of its own borrows that of a stats line, which may be some seconds old.
            findings = _claim(findings, _SYMPTOM == "logged_error", spans, str(cause), _READING_S)
    # A stop is an incident once it has dropped something.
    dropped = findings.filter(
        (orderly_stop == _CAUSE)
        & pl.col("is_claimed")
        & ((_SCOPE == "request") | _SYMPTOM.is_in(["http_error", "dropped"]))
    )
    stops = outages.filter(orderly_stop == _CAUSE)
    harmful = stops.filter(touching(stops, dropped, 0).is_not_null())
    is_harmful = pl.lit(touching(findings, harmful, 0)).is_not_null()
    kept = findings.filter((orderly_stop != _CAUSE) | is_harmful)
    return kept.with_columns(needs_support=pl.col("needs_support") & (_SYMPTOM != "shutdown"))


def claim_for_windows(findings: pl.DataFrame) -> pl.DataFrame:
    """Timeouts follow from a queue or a stall, and odd outputs from the NaN around them."""
    for entry in sorted((entry for entry in CAUSES.values() if entry.explains), key=lambda entry: entry.explain_order):
        cause = entry.id
        firm = findings.filter((cause == _CAUSE) & _IS_FIRM & ((_SCOPE == "window") | pl.lit(not entry.is_unexplained)))
        if firm.is_empty():
            continue
        # NaN stays in reused cache blocks, so bad answers up to a minute apart are one stretch.
        spans = clustered(firm, _NEIGHBOUR_S if entry.may_spoil_answers and not entry.is_unexplained else _READING_S)
        spans = spans.filter(pl.col("findings") >= entry.fewest_to_explain)
        weaker = [other.id for other in CAUSES.values() if cause in other.yields_to]
        is_weaker_window = (_SCOPE == "window") & _CAUSE.is_in(weaker)
        findings = _claim(findings, is_weaker_window, spans.filter(END - START > SECOND), cause, 2 * _READING_S)
        is_unexplained = _CAUSE.is_in(CAUSES.having("is_vague")) | ~_SYMPTOM.is_in(["server_error", "http_error"])
        if entry.shows_in_answers:
            # A timeout is only suspected where no gauges cover it, and the load could then be to blame as well.
            is_unexplained &= (_SYMPTOM != "timeout") | (pl.col("confidence") != "suspected")
        findings = _claim(findings, _SYMPTOM.is_in(entry.explains) & is_unexplained, spans, cause, _READING_S)
    return _claim_for_logged_errors(findings)


def _claim_for_logged_errors(findings: pl.DataFrame) -> pl.DataFrame:
    """A request that fails with no reason takes the cause of a request's error that the log names at that time."""
    is_servers_error = (_SYMPTOM == "refusal") & ~_CAUSE.is_in(CAUSES.having("is_callers_fault")) & _IS_FIRM
    for (cause,), errors in findings.filter(is_servers_error).sort("cause").partition_by("cause", as_dict=True).items():
        for symptoms, slack_s in ((["server_error", "http_error"], _READING_S), (["logged_error"], _AT_ONCE_S)):
            findings = _claim(findings, _has_no_cause() & _SYMPTOM.is_in(symptoms), errors, str(cause), slack_s)
    return findings


def claim_undated(findings: pl.DataFrame) -> pl.DataFrame:
    """A client's bare 500 or lost connection, with no time, follows from the one cause of all the 500s in the log."""
    logged = (
        findings.filter(_SYMPTOM == "http_error", "is_dated")
        .filter((_CAUSE.n_unique() == 1).over("place"), ~_has_no_cause())
        .sort("start")
        .unique("place", keep="last")
    )
    is_open = (~pl.col("is_dated") & (_SCOPE == "request") & pl.col("template").str.contains(_SAYS_NOTHING)).fill_null(
        False
    ) & pl.col("place").is_in(logged["place"].implode())
    taken = ("cause", "start", "end", "run")
    claimed = findings.filter(is_open).drop(taken).join(logged.select("place", *taken), on="place")
    return pl.concat(
        [findings.filter(~is_open), claimed.with_columns(is_claimed=True, template=None)], how="diagonal_relaxed"
    )


def name_refusals(findings: pl.DataFrame) -> pl.DataFrame:
    """Bare 400s take the cause of the refusals nearby or undated that have a reason, if those agree.

    The server's log learns it from what a client kept, and a gateway's access log from the server's log too.
    """
    findings = _named_after(findings, "http_refusal", ["refused"])
    return _named_after(findings, "refused_without_reason", ["refused", "refusal"])


def _named_after(findings: pl.DataFrame, bare_symptom: str, with_reason: list[str]) -> pl.DataFrame:
    bare = findings.filter(bare_symptom == _SYMPTOM)
    if bare.is_empty():
        return findings
    kept = findings.filter(_SYMPTOM.is_in(with_reason))
    # Refusals agree if they have one cause all day. An undated one may be from any day.
    has_undated = (~pl.col("is_dated")).any().over("place")
    kept = kept.with_columns(day=pl.when(~has_undated).then("day")).filter(
        (_CAUSE.n_unique() == 1).over("place", "day")
    )
    for (cause,), rows in kept.sort("cause").partition_by("cause", as_dict=True).items():
        is_near = pl.lit(touching(bare, rows, _BORROWED_TIME_S)).is_not_null() & pl.col("place").is_in(
            rows["place"].implode()
        )
        is_named = is_near | pl.col("place").is_in(rows.filter(~pl.col("is_dated"))["place"].implode())
        bare = bare.with_columns(cause=pl.when(is_named).then(pl.lit(cause)).otherwise(_CAUSE))
    return pl.concat([findings.filter(bare_symptom != _SYMPTOM), bare])


def corroborate(findings: pl.DataFrame) -> pl.DataFrame:
    """Weak signs that confirm each other.

    One string of `!` in a JSON answer may be a joke, and several in a minute are not. A short halt may be one slow
    step, but not when requests time out in it. A rejected token may be harmless, but not when a request
    fails with it for no other reason.
    """
    is_odd = pl.col("needs_support") & (_SYMPTOM == "character_run")
    odd = findings.filter(is_odd).sort("place", "start")
    together = pl.len().over(opens_cluster(_NEIGHBOUR_S * SECOND, "place").cum_sum())
    findings = pl.concat([findings.filter(~is_odd), odd.with_columns(needs_support=together < _SEVERAL)])
    is_deadline = _SYMPTOM.is_in(UNSERVED) & (END - START >= _READING_S * SECOND)
    findings = _confirm_weak_findings(findings, "frozen", is_deadline, _READING_S)
    return _confirm_weak_findings(findings, "fsm_desync", _has_no_cause() & (_SYMPTOM == "server_error"), _AT_ONCE_S)


def _confirm_weak_findings(findings: pl.DataFrame, symptom: str, is_failure: pl.Expr, slack_s: float) -> pl.DataFrame:
    """A weak finding of this symptom becomes firm where such a failure ends in it."""
    is_weak = pl.col("needs_support") & (symptom == _SYMPTOM)
    weak, ends = findings.filter(is_weak), findings.filter(is_failure).with_columns(start=END)
    weak = weak.with_columns(needs_support=touching(weak, ends, slack_s).is_null())
    return pl.concat([findings.filter(~is_weak), weak])


def drop_unsupported(findings: pl.DataFrame) -> pl.DataFrame:
    """Keep a weak finding only near firm ones of its cause. A request then keeps the first of its findings."""
    weak, firm = findings.filter("needs_support"), findings.filter(~pl.col("needs_support"))
    beside = clustered(firm.filter(_CAUSE.is_in(weak["cause"].implode()), ~_has_no_cause(), _IS_FIRM), _NEIGHBOUR_S)
    weak = weak.filter(touching(weak, beside, _NEIGHBOUR_S, same_cause=True).is_not_null())
    # An unexplained queue is dropped once another cause explains it.
    kept = pl.concat([weak, firm]).filter((_SYMPTOM != "backlog") | ~pl.col("is_claimed")).sort("id")
    return kept.filter((_SCOPE != "request") | pl.struct("day", "request_key").is_first_distinct())
