"""Starts that hung or kept being stopped, probes that stopped a server, and exits that no log explains.

An error of the server's own always comes first: a probe that kills a dead engine has only done its job.
"""

import json
import statistics
from collections.abc import Iterator
from itertools import pairwise, zip_longest

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.catalog.model import Confidence
from llmortem.catalog.reading import doing
from llmortem.incidents.history import ERRORS, NEAR_US, Conclusion, History, last_of
from llmortem.incidents.outcomes import UNFINISHED_START
from llmortem.incidents.probes import (
    busy_health_checks,
    probe_figures,
    probe_kill,
    silent_health_checks,
    systemd_timeout,
)
from llmortem.incidents.rows import Finding, RunRow, StartSign, rows_by
from llmortem.incidents.spans import DAY, END, SECOND, SPAN_SCHEMA, START
from llmortem.text.words import count, duration

_QUOTED_CHARS = 120
_KILLS = ["loss", "death"]
_POD_SIGNS = ("probe_killed", "probe_failed", "container_exit", "clean_exit", "crash_loop", "cannot_start", "running")
# Two interrupted starts may be manual stops, so they are not yet a crash loop.
_STOPPED_STARTS = 3
# A probe with Kubernetes' defaults fails its third time after this long.
_SHORTEST_ALLOWANCE_S = 20
_SAME_TROUBLE_US = 3600 * SECOND
# Fetching and loading weights may print nothing for a long time.
_HUNG_S, _HUNG_ON_WEIGHTS_S = 600, 1800
_WEIGHT_PHASES = ("downloading", "loading")
# Ray places workers within seconds if it has the GPUs, and the server itself says that it is still waiting.
_HUNG_ON_RAY_S = 60


def explain_starts(findings: pl.DataFrame, runs: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """The findings that this leaves open, those that it makes or explains, and the spans in which a server was down.

    Among those made, with the scope `UNFINISHED_START`, is each start that never got ready, for no known reason, and
    that no other start followed.
    """
    is_sign = pl.col("scope") == "sign"
    signs, findings = findings.filter(is_sign).sort("start", "line"), findings.filter(~is_sign)
    related = rows_by(
        findings.filter(
            pl.col("place").is_in(signs["place"].implode()),
            pl.col("symptom").is_in([*ERRORS, *_KILLS, "frozen", "connection_refused"]),
        ),
        "place",
        Finding,
    )
    runs_of = rows_by(runs.filter(pl.col("server").is_in(signs["place"].implode())), "server", RunRow)
    made, explained, spans = [], [], []
    for place, rows in rows_by(signs, "place", StartSign).items():
        parsed: list[StartSign] = [row | json.loads(row["parameters"] or "{}") for row in rows]
        server = History(runs_of[place], parsed, related[place])
        conclusions = list(_conclusions(server))
        for run, following in zip_longest(server.runs, server.runs[1:]):
            if following is None or following["start"] - run["last_seen"] > DAY:
                made += _unfinished_start(server, run, conclusions)
        for conclusion in conclusions:
            cause = CAUSES.blamed_for(conclusion.symptom)
            made += _rows(conclusion, cause, rows[0])
            spans.append((place, rows[0]["deployment"], cause, conclusion.start, conclusion.end + NEAR_US // 2))
            is_explained = (pl.col("place") == place) & _follows_from(conclusion)
            explained.append(_claimed(findings.filter(is_explained), cause, conclusion))
            findings = findings.filter(~is_explained)
    new = pl.concat([pl.DataFrame(made, schema=findings.schema), *explained], how="vertical_relaxed")
    return findings, new, pl.DataFrame(spans, schema=SPAN_SCHEMA, orient="row")


def _unfinished_start(server: History, run: RunRow, conclusions: list[Conclusion]) -> list[dict[str, object]]:
    if not server.unfinished(run) or any(run["start"] <= one.end <= run["last_seen"] + DAY for one in conclusions):
        return []
    signs = server.signs_of(run)
    stop = signs.get("terminated") or signs.get("interrupted")
    if (last := stop or signs.get("waiting") or signs.get("progress")) is None:
        return []
    phase = doing(server.phase_of(run))
    ending = ("The start was stopped" if stop else "The log ends during the start") + (
        f", while {phase}" if phase else ""
    )
    after_s = (last["start"] - run["start"]) // SECOND if last["is_dated"] else 0
    after = f", {duration(after_s)} after it began" if after_s else ""
    seen = signs.get("waiting") or signs.get("progress")
    statement = f"{ending}{after}." + (f" Its last step: “{seen['statement'][:_QUOTED_CHARS]}”" if seen else "")
    # It lasts until the run was last seen, but is filed under the day on which the run began.
    filed = {"id": None, "start": run["start"], "day": run["start"] // DAY}
    return [{**last, **filed, "scope": UNFINISHED_START, "statement": statement, "failures": 1}]


def _follows_from(conclusion: Conclusion) -> pl.Expr:
    is_then = ((conclusion.start - NEAR_US <= END) & (conclusion.end + NEAR_US >= START)) | ~pl.col("is_dated")
    is_silence = pl.col("cause") == CAUSES.blamed_for("frozen")
    is_result = pl.col("symptom").is_in([*_KILLS, "logged_error"]) | is_silence
    return ((pl.col("scope") == "event") & is_result & is_then).fill_null(False)


def _claimed(rows: pl.DataFrame, cause: str, conclusion: Conclusion) -> pl.DataFrame:
    """The rows as consequences of the conclusion, but for the lines that it already quotes."""
    rows = rows.filter(~pl.col("statement").is_in([quote["statement"] for quote in conclusion.quotes]))
    at = START.clip(conclusion.start, conclusion.end)
    return rows.with_columns(cause=pl.lit(cause), is_claimed=True, needs_support=False, template=None, start=at, end=at)


def _rows(conclusion: Conclusion, cause: str, sign: StartSign) -> list[dict[str, object]]:
    cited = conclusion.quotes[0] if conclusion.quotes else sign
    shared: dict[str, object] = {
        "server": sign["server"], "deployment": sign["deployment"], "place": sign["place"],
        "cause": cause, "confidence": conclusion.confidence, "start": conclusion.start, "end": conclusion.end,
        "run": conclusion.run and conclusion.run["start"], "is_dated": cited["is_dated"], "needs_support": False,
        "is_claimed": False, "is_root": False, "weight": 1.0,
    }  # fmt: skip
    fact = {
        "scope": "fact", "symptom": "fault", "is_root": True, "statement": conclusion.statement,
        "rule": f"{cause}.{conclusion.rule}", "parameters": json.dumps(conclusion.parameters),
    }  # fmt: skip
    quotes = [{"scope": "event", "symptom": row["symptom"], "statement": row["statement"]} | _cited(row)
              for row in conclusion.quotes]  # fmt: skip
    return [shared | fact | _cited(cited), *(shared | quote for quote in quotes)]


def _cited(row: Finding) -> dict[str, object]:
    return {"path": row["path"], "line": row["line"]}


def _conclusions(server: History) -> Iterator[Conclusion]:
    """The most direct evidence goes first. A later conclusion about the same time is left out."""
    kept: list[Conclusion] = []
    troubles = _episodes(server, *_POD_SIGNS)
    candidates = [
        *(
            _hung_start(server.around(run["start"], run["last_seen"]), run)
            for run in server.runs
            if run["ready"] is None
        ),
        *(busy_health_checks(server.around_signs(signs), signs) for signs in _episodes(server, "busy_health_check")),
        *(silent_health_checks(server, signs) for signs in _episodes(server, "silent_health_check")),
        *(systemd_timeout(server, signs) for signs in _episodes(server, "start_timed_out")),
        *(probe_kill(server.around_signs(signs), signs) for signs in troubles),
        *_stopped_starts(server),
        *(_unexplained_exit(server.around_signs(signs), signs) for signs in troubles),
    ]
    for conclusion in filter(None, candidates):
        if not any(_is_same_trouble(conclusion, other) for other in kept):
            kept.append(conclusion)
            yield conclusion


def _is_same_trouble(conclusion: Conclusion, earlier: Conclusion) -> bool:
    if conclusion.rule == earlier.rule == "hung":
        return False
    is_undated = not all(quote["is_dated"] for quote in (*conclusion.quotes, *earlier.quotes))
    return is_undated or (
        conclusion.start <= earlier.end + _SAME_TROUBLE_US and earlier.start <= conclusion.end + _SAME_TROUBLE_US
    )


def _episodes(server: History, *symptoms: str) -> list[list[StartSign]]:
    episodes: list[list[StartSign]] = []
    for sign in (sign for sign in server.signs if sign["symptom"] in symptoms):
        if not episodes or (sign["is_dated"] and sign["start"] - episodes[-1][-1]["start"] > _SAME_TROUBLE_US):
            episodes.append([])
        episodes[-1].append(sign)
    return episodes


def _stopped_starts(whole: History) -> Iterator[Conclusion]:
    """Starts in a row that were stopped or vanished. One SIGTERM alone may be anybody's, and is no probe's."""
    series: list[list[RunRow]] = [[]]
    for run in whole.runs:
        if series[-1] and (not whole.unfinished(run) or run["start"] - series[-1][-1]["last_seen"] > DAY):
            series.append([])
        series[-1] += [run] if whole.unfinished(run) else []
    for unfinished in series:
        runs = [run for run in unfinished if "interrupted" not in whole.signs_of(run)]
        if not runs:
            continue
        server = whole.around(runs[0]["start"], runs[-1]["last_seen"])
        stops = [stop for run in runs if (stop := server.signs_of(run).get("terminated"))]
        # A probe stops each start after the same time, and a person does not.
        stopped_after_s = [(run["end"] - run["start"]) / SECOND for run in runs if run["end"] is not None]
        is_timed = len(stops) > 1 and len(stopped_after_s) > 1 and _is_regular(stopped_after_s)
        is_in_pod = any(sign["symptom"] in _POD_SIGNS for sign in server.signs)
        was_kept_down = stops and (is_timed or is_in_pod) and all(run["ready"] is None for run in server.runs)
        is_loop = len(runs) >= _STOPPED_STARTS and all(
            later["start"] - run["start"] <= _SAME_TROUBLE_US for run, later in pairwise(runs)
        )
        is_explained = not stops and any(row["symptom"] == "outside_proof" for row in server.findings)
        if is_explained or not (is_loop or (was_kept_down and runs[0]["end"] is not None)):
            continue
        # The last start may still be under way.
        starts, runs = len(runs), [run for run in runs if run["end"] is not None]
        ends = [max(run["end"] or 0, (server.signs_of(run).get("progress") or run)["start"]) for run in runs]
        lives = [(end - run["start"]) / SECOND for run, end in zip(runs, ends, strict=True)]
        lived_s, last = round(statistics.median(lives)), runs[-1]
        were_told = 2 * len(stops) >= len(runs)
        ending = "got SIGTERM" if were_told else "left off without an error or a shutdown"
        starts = len(runs) if were_told else starts
        subject = "A start" if starts == 1 else f"{starts} starts in a row"
        after = f", after about {lived_s:,} s{' each' * (len(runs) > 1)}" if lived_s else ""
        statement = f"{subject} {ending} {server.doing_in(last)}{after}."
        is_regular = is_loop and _is_regular(lives)
        quotes = stops[-1:] or [sign for sign in (server.signs_of(last).get("progress"),) if sign]
        rule, figures = "starting" if were_told else "vanishing", probe_figures(server.runs, last, "liveness", lived_s)
        confidence: Confidence = "likely" if were_told and is_regular else "suspected"
        yield Conclusion("stopped_by_probe", rule, confidence, statement, ends[0], ends[-1], last, quotes, figures)


def _is_regular(lives_s: list[float]) -> bool:
    typical_s = statistics.median(lives_s)
    return typical_s >= _SHORTEST_ALLOWANCE_S and max(lives_s) - min(lives_s) <= max(typical_s / 4, 30)


def _hung_start(server: History, run: RunRow) -> Conclusion | None:
    """A log that merely ends proves nothing. Something later must show that the server was still not up."""
    signs = server.signs_of(run)
    progress, phase = signs.get("progress"), server.phase_of(run)
    if progress is None and "waiting" in signs:
        progress = signs["waiting"].copy()
        progress["start"] = run["start"]
    if progress is None or not progress["is_dated"] or not server.unfinished(run):
        return None
    witnesses: list[Finding] = [
        *(sign for name in ("waiting", "terminated", "interrupted") if (sign := signs.get(name))),
        *(sign for sign in server.signs if sign["symptom"] == "probe_failed" and _is_same_start(server, sign, run)),
        *(row for row in server.findings if row["symptom"] == "connection_refused" and row["run"] == run["start"]),
    ]
    # The times of other sources are often a time zone apart, so they must also begin early in the start.
    outside = [row["start"] for row in witnesses if row["symptom"] == "connection_refused"]
    if outside and min(outside) - progress["start"] > _HUNG_ON_WEIGHTS_S * SECOND:
        witnesses = [row for row in witnesses if row["symptom"] != "connection_refused"]
    latest = max((row for row in witnesses if row["is_dated"]), key=lambda row: row["start"], default=progress)
    silent_s = (latest["start"] - progress["start"]) // SECOND
    limits_s = dict.fromkeys(_WEIGHT_PHASES, _HUNG_ON_WEIGHTS_S) | {"waiting_for_ray": _HUNG_ON_RAY_S}
    if silent_s < limits_s.get(phase or "", _HUNG_S):
        return None
    statement = f"The start made no progress for at least {count(silent_s // 60, 'minute')}, {server.doing_in(run)}."
    quotes = [progress, *([latest] if latest["scope"] == "sign" and latest["line"] != progress["line"] else [])]
    parameters = {"phase": phase, "doing": doing(phase) or "starting", "minutes": silent_s // 60}
    return Conclusion(
        "start_hung", "hung", "likely", statement, progress["start"], latest["start"], run, quotes, parameters
    )


def _is_same_start(server: History, failure: StartSign, run: RunRow) -> bool:
    """Whether a failed probe is about this start, and not about a later container whose log is not here."""
    exits = [sign for sign in server.signs if sign["symptom"] == "container_exit" and sign["start"] > run["start"]]
    began = [sign["start"] - (sign.get("lived_s") or 0) * SECOND for sign in exits]
    is_first = all(at <= run["start"] + NEAR_US for at in began) and not any(
        sign["symptom"] == "probe_killed" for sign in server.signs if not exits
    )
    return bool(failure["run"] == run["start"] and is_first)


def _unexplained_exit(server: History, signs: list[StartSign]) -> Conclusion | None:
    exit_ = last_of(signs, "container_exit") or last_of(signs, "crash_loop")
    has_run = exit_ or last_of(signs, "running") or any(run["ready"] or run["is_start_seen"] for run in server.runs)
    cited = exit_ or (None if has_run else last_of(signs, "cannot_start"))
    if cited is None:
        return None
    run = server.run_at(cited)
    is_killed = any(row["symptom"] in _KILLS and not row["needs_support"] for row in server.findings)
    # 143 is an orderly stop.
    if is_killed or cited.get("code") == 143 or server.has_failed(run, signs[0]["start"], signs[-1]["start"]):
        return None
    restarts = max(sign.get("restarts") or 0 for sign in signs)
    at = cited["start"]
    if exit_:
        again = f" and has been restarted {count(restarts, 'time')}" if restarts else ""
        rule, statement = "container_exit", f"The container failed{again}, and no log here says why."
    else:
        rule, statement = "pod_not_started", "Kubernetes could not start the container, so the server never ran."
    return Conclusion("logged_error", rule, "suspected", statement, at, at, run, [cited], {"event": cited["statement"]})
