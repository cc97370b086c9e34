"""An incident, told whole: what happened, why, the evidence, and what to do."""

import json
from collections.abc import Iterator

import polars as pl

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.symptoms import SYMPTOMS
from llmortem.lake import tables as t
from llmortem.lake.schema import Table
from llmortem.lake.store import Lake
from llmortem.notes import IncidentNote, Notes
from llmortem.views.document import Block, Item, cited, stretch, with_text
from llmortem.views.rows import Row, rows_of, run_at

_ROLES = {
    "for": "Evidence for",
    "consequence": "What followed",
    "against": "Evidence against",
    "ruled_out": "Look-alikes ruled out",
    "missing": "What would tell more",
}
_VICTIMS = 3


def note_items(note: IncidentNote | None) -> Iterator[Item]:
    if note:
        said = {"Corrected to": note.cause, "Ticket": note.ticket, "Note": note.note}
        yield from (Item(text, label, "notes.toml") for label, text in said.items() if text)


def explain_incident(lake: Lake, incident: Row, notes: Notes, zone: str, *, is_public: bool) -> list[Block]:
    """With `is_public`, it is a bug report: it gains the launch settings, and holds no user's text or name."""
    id_, cause = incident["incident_id"], CAUSES[incident["cause"]]
    during = (incident["started_at"], incident["ended_at"])

    def rows_in(table: Table) -> list[Row]:
        return rows_of(lake, table, pl.col("incident_id") == id_).collect().to_dicts()

    victims = (
        rows_of(lake, t.REQUESTS, pl.col("incident_id") == id_, during=during)
        .sort("started_at")
        .head(_VICTIMS)
        .collect()
        .to_dicts()
    )
    run = Run(run_at(lake, incident["server"], during[0]) or {"model": victims[0]["model"] if victims else None})
    others = rows_of(
        lake, t.INCIDENTS, pl.col("group_id") == incident["group_id"], pl.col("incident_id") != id_
    ).collect()
    overlaps = (pl.col("started_at") <= during[1]) & (pl.col("ended_at") >= during[0])
    beside = rows_of(
        lake, t.INCIDENTS, overlaps, pl.col("server") == incident["server"], pl.col("incident_id") != id_
    ).collect()
    about = " ".join(filter(None, (run.get(name) for name in ("engine", "version", "model"))))
    head = [
        Item(f"{cause.id} ({incident['confidence']})", "Cause"),
        Item(stretch(*during, zone, is_dated=incident["is_dated"]), "When"),
        Item(incident["server"] + (f" ({about})" if about else ""), "Server"),
        *(
            Item(f"{server} (incident {other})", "Also on")
            for server, other in others.select("server", "incident_id").iter_rows()
        ),
        *(
            Item(f"{other_cause} (incident {other_id}), a separate cause", "Meanwhile")
            for other_cause, other_id in beside.select("cause", "incident_id").iter_rows()
        ),
        *note_items(notes.for_incident(id_, incident["group_id"])),
    ]
    evidence = rows_in(t.EVIDENCE)
    factors = [row for row in rows_in(t.FAILURE_FACTORS) if not is_public or row["factor"] != "caller"]
    blocks = [
        Block(f"Incident {id_}: {incident['summary']}", head),
        Block("What happened", [Item(text) for text in (" → ".join(cause.chain), cause.mechanism) if text]),
        *(
            Block(heading, [Item(r["statement"], source=cited(r)) for r in evidence if r["role"] == role])
            for role, heading in _ROLES.items()
        ),
        Block(
            "Is it the load?",
            list(_load_items(rows_in(t.LOAD_EFFECTS), has_victims=bool(victims)))
            if not cause.takes_server_down
            else [],
        ),
        Block(
            "Which requests?",
            [*(Item(row["statement"]) for row in factors), *_victim_items(victims, zone, is_public=is_public)],
        ),
        Block("What changed?", list(_change_items(rows_in(t.RUN_CHANGES), zone))),
        Block(
            "How much fits?",
            [
                Item(row["statement"] + " Use this one." * (row["is_advice"] and row["kind"] != "max_tokens"))
                for row in rows_in(t.CAPACITY_LIMITS)
            ],
        ),
        Block(
            "What to do",
            with_text(
                Item(cause.experiment_for(run), "Confirm"),
                Item(incident["next_step"], "Fix"),
                Item(cause.will_not_help_for(run), "No use"),
            ),
        ),
        Block(
            "Known issues that may apply",
            [
                Item(f"{issue.advice} ({issue.certainty.capitalize()}.)", source=issue.url, kind="link")
                for issue in cause.known_issues_for(run)
            ],
        ),
    ]
    if is_public and run.args:
        blocks.append(
            Block("Launch settings", [Item(json.dumps(run.args, indent=1, ensure_ascii=False), kind="verbatim")])
        )
    return [block for block in blocks if block.items]


def _load_items(effects: list[Row], *, has_victims: bool) -> Iterator[Item]:
    if has_victims and not effects:
        yield Item(
            "No gauges cover these requests, so it cannot be said. The server log or Prometheus scrapes would show."
        )
    for symptom in dict.fromkeys(row["symptom"] for row in effects):
        of_symptom = [row for row in effects if row["symptom"] == symptom]
        telling = [row for row in of_symptom if row["loaded_requests"] and row["verdict"] != "too_few_requests"]
        # A full cache and a queue usually come together, and then say the same.
        distinct = {
            (row["loaded_requests"], row["loaded_failures"]): row for row in reversed(telling or of_symptom[:1])
        }
        yield from (Item(row["statement"]) for row in reversed(distinct.values()))
        if (held := of_symptom[0]["cache_time_ratio"]) and any(row["loaded_requests"] for row in of_symptom):
            yield Item(f"Those requests held about {held:.0%} of the cache's time while they lasted.")


def _victim_items(victims: list[Row], zone: str, *, is_public: bool) -> Iterator[Item]:
    for row in victims:
        traits = [
            f"{name}={row[name]}" for name in ("prompt_tokens", "max_tokens", "temperature") if row[name] is not None
        ]
        traits += [word for word, name in (("structured", "is_structured"), ("streamed", "is_stream")) if row[name]]
        when = stretch(row["started_at"], None, zone, is_dated=row["is_dated"])
        text = f"{row['request_id'] or 'A request without an id'} at {when} {SYMPTOMS[row['symptom']]}"
        yield Item(
            text + (f" ({', '.join(traits)})." if traits else "."), "First" if row is victims[0] else "Then", cited(row)
        )
        if row["excerpt"] and row is victims[0] and not is_public:
            yield Item(row["excerpt"][:210], "Output")


def _change_items(changes: list[Row], zone: str) -> Iterator[Item]:
    if changes:
        started = stretch(changes[0]["clean_started_at"], None, zone)
        yield Item(f"The run of {changes[0]['clean_server']} that began {started} did not have this fault.")
    for row in changes:
        yield Item(
            f"{row['setting']}: {row['failing_value'] or 'the default'} here, {row['clean_value'] or 'the default'} "
            "there."
        )
