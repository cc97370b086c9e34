"""The facts for and against an incident's cause, as sentences."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import polars as pl

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.described import OPENING
from llmortem.catalog.model import Sign
from llmortem.catalog.symptoms import SYMPTOMS
from llmortem.detect.counted_failures import COUNTED
from llmortem.detect.exporter_records import FROM_METRICS
from llmortem.incidents.rows import Incident, Tally
from llmortem.text.words import count

ROLES = ("for", "consequence", "against", "ruled_out", "missing")
_MOST_PER_ROLE = 6
_OWN_WORDS = ("fsm_rejection", "fsm_desync", "http_refusal", "http_error", "shutdown")


class EvidenceRow(NamedTuple):
    role: str
    statement: str
    path: str | None = None
    line: int | None = None


def tally(findings: pl.DataFrame) -> pl.DataFrame:
    """One row per incident and kind of finding: how many there are, and the one to cite."""
    is_window = pl.col("scope") == "window"
    order = pl.when(is_window).then(-pl.col("weight")).otherwise(0)
    counted = pl.when(pl.col("rule").str.ends_with(COUNTED)).then("rule")
    return (
        findings.drop_nulls("incident_id")
        .sort(~pl.col("is_root"), order, "start", "id")
        .group_by("incident_id", "is_claimed", "scope", "symptom", counted.alias("counted"), maintain_order=True)
        .agg(
            pl.col("statement", "request_id", "path", "line", "is_root", "start", "rule", "parameters").first(),
            pl.col("has_text").any(ignore_nulls=False),
            pl.col("weight").sum(),
        )
        .sort(
            "is_claimed",
            ~pl.col("is_root"),
            pl.col("scope").replace_strict({"fact": 0, "window": 1, "request": 2, "event": 3}),
            -pl.col("weight"),
            "start",
        )
    )


def gather(incident: Incident, tallies: list[Tally], run: Run, tokens: pl.DataFrame) -> list[EvidenceRow]:
    cause = CAUSES[incident["cause"]]
    kinds = set(incident["kinds"]) | {"gauges" for kind in incident["kinds"] if kind in ("logs", "samples")}
    kinds |= set() if tokens.is_empty() else {"model_files"}
    seen = {row["symptom"] for row in tallies if not row["is_claimed"]} | (kinds & {"gauges"})
    names = dict(tokens.drop_nulls("token").select("token_id", "token").iter_rows())
    facts = [
        *(
            EvidenceRow("consequence" if row["is_claimed"] else "for", _sentence(row, names), row["path"], row["line"])
            for row in tallies
        ),
        *(
            EvidenceRow(fact.role, text, run.get("path"), None if fact.is_from_other_line else run.get("line"))
            for fact, text in cause.facts_for(run)
        ),
        *islice(_likeness_facts(tallies), 1),
        *(stop_token_facts(tokens) if cause.is_settled_by_stop_tokens else ()),
    ]
    lacks_text = cause.shows_in_answers and all(row["has_text"] is False for row in tallies if not row["is_claimed"])
    # A paste is a log, and may still hold an answer.
    kinds |= {"requests" for row in tallies if row["has_text"]}
    kinds -= {"requests"} if lacks_text else set()
    for other in cause.look_alikes:
        if lacks_text and CAUSES[other.cause].shows_in_answers:
            facts.append(EvidenceRow("against", f"Nothing here rules out {other.cause}: no answer's text was kept."))
        elif seen & set(other.ruled_out_by):
            facts.append(EvidenceRow("ruled_out", f"Not {other.cause}: {other.difference}."))
        elif not other.ruled_out_by:
            facts.append(EvidenceRow("missing", f"{other.cause} is not ruled out: {other.difference}."))
        else:
            facts.append(EvidenceRow("against", f"Nothing here rules out {other.cause}."))
    # No scrape or trace can say more about a crash than its traceback does.
    if not (cause.is_unexplained and seen & {"exception", "death"}):
        facts += [EvidenceRow("missing", why) for kind, why in cause.wants.items() if kind not in kinds]
    by_role = ([fact for fact in facts if fact.role == role][:_MOST_PER_ROLE] for role in ROLES)
    return [fact for chosen in by_role for fact in chosen]


def _likeness_facts(tallies: list[Tally]) -> Iterator[EvidenceRow]:
    for row in tallies:
        if (others := _parameters(row).get("next_most_like")) is not None:
            also = f" It could also be {' or '.join(others)}." if others else ""
            said = "No rule names the cause. This one is a guess: the text reads like public reports that had it."
            yield EvidenceRow("for", said + also, row["path"])


def _sentence(row: Tally, names: dict[int, str]) -> str:
    statement, number = _with_token(row, names), int(row["weight"])
    if row["scope"] == "request":
        named = f", {row['request_id']}," if row["request_id"] else ""
        if number == 1:
            return _closed(f"One request{named} {statement}")
        return _closed(f"{count(number, 'request')} {SYMPTOMS[row['symptom']]}. The first{named} {statement}")
    if row["scope"] != "event" or statement.startswith(OPENING):
        return statement
    if (row["rule"] or "").endswith(COUNTED):
        return f"The server's metrics count {count(number, 'request')} {statement}."
    if statement.endswith(FROM_METRICS):
        return f"The metrics show{f' {number:,} such events' * (number > 1)}: {statement.removesuffix(FROM_METRICS)}"
    times = f" ({number:,} such records)" if number > 1 else ""
    return (
        f"The log shows {'that ' * (not row['symptom'].startswith('http'))}{statement}{times}."
        if row["symptom"] in _OWN_WORDS
        else f"The log says{times}: {statement}"
    )


def _closed(sentence: str) -> str:
    return sentence if sentence.endswith(".") else f"{sentence}."


def stop_token_facts(tokens: pl.DataFrame) -> Iterator[EvidenceRow]:
    """What the checkpoint's own files say about its end-of-turn tokens."""
    markers = tokens.filter(pl.col("ends_turn") & pl.col("is_stop").is_not_null())
    for row in markers.filter(~pl.col("is_stop")).iter_rows(named=True):
        name = "" if row["token"] is None else f" (`{row['token']}`)"
        yield EvidenceRow(
            "for",
            f"The end-of-turn token id {row['token_id']}{name} is not in generation_config.json's `eos_token_id`.",
            row["path"],
            1,
        )
    if not markers.is_empty() and markers["is_stop"].all():
        yield EvidenceRow(
            "against", "The configuration files list every end-of-turn token as a stop token.", markers["path"][0], 1
        )


def signs_of(tallies: list[Tally]) -> list[Sign]:
    """The rules that gave an incident its cause, the strongest first."""
    return [Sign(row["rule"], _parameters(row)) for row in tallies if row["rule"] and not row["is_claimed"]]


def _parameters(row: Tally) -> dict[str, Any]:
    return dict(json.loads(row["parameters"] or "{}"))


def _with_token(row: Tally, names: dict[int, str]) -> str:
    """The finding's statement, with its token's id and, where the model's files give it, its text."""
    statement, parameters = str(row["statement"]), _parameters(row)
    if "token_id" not in parameters:
        return statement
    token_id = parameters["token_id"]
    name = f" (`{names[token_id]}`)" if token_id in names else ""
    return statement.replace("{token}", f"token id {'?' if token_id is None else token_id}{name}")
