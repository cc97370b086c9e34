"""An incident, told whole: what happened, why, the evidence, and what to do."""

from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.symptoms import SYMPTOMS
from llmortem.lake import tables as t
from llmortem.lake.noted_views import OVERRULED
from llmortem.lake.notes import IncidentNote, load_notes
from llmortem.lake.schema import Table
from llmortem.lake.store import Lake
from llmortem.present.views.causes import chain_so_far
from llmortem.present.views.document import Block, Item, cited, stretch, with_text
from llmortem.present.views.groups import IncidentGroup
from llmortem.present.views.life import Lives
from llmortem.present.views.lookup import group_of
from llmortem.present.views.postmortem import postmortem_blocks
from llmortem.present.views.rows import Row, evidence_of, rows_of, run_at
from llmortem.settings import Settings
from llmortem.text.words import some

_ROLES = {
    "for": ("Evidence for", "Why", True),
    OVERRULED: ("Why it was first diagnosed as {diagnosed_cause}", "Overruled", True),
    "consequence": ("What followed", "Effect", True),
    "against": ("Evidence against", "Against", True),
    "ruled_out": ("Look-alikes ruled out", "Ruled out", False),
    "missing": ("What would tell more", "Missing", False),
}
_VICTIMS = 3


def note_items(note: IncidentNote | None) -> Iterator[Item]:
    if note:
        said = {
            "Status": note.status,
            "Owner": note.owner,
            "Corrected to": note.cause,
            "Ticket": note.ticket,
            "Note": note.note,
        }
        yield from (Item(text, label, "notes.toml") for label, text in said.items() if text)


def explain_incident(lake: Lake, incident: Row, settings: Settings, *, is_public: bool) -> list[Block]:
    """With `is_public`, it is a bug report: with a timeline and the environment, and no user's text or name."""
    notes, lives, zone = load_notes(lake), Lives(lake, settings), settings.report_timezone
    group, incident = group_of(lake, incident), notes.applied_to(incident)
    id_, account = incident["incident_id"], _Account(lake, incident, zone, is_public=is_public)
    others = rows_of(lake, t.INCIDENTS, pl.col("incident_id") != id_)
    replicas = others.filter(pl.col("group_id") == incident["group_id"]).collect()
    overlaps = (pl.col("started_at") <= incident["ended_at"]) & (pl.col("ended_at") >= incident["started_at"])
    beside = others.filter(overlaps, pl.col("server") == incident["server"]).collect()
    head = [
        Item(f"{incident['cause']} ({incident['confidence']})", "Cause"),
        Item(stretch(incident["started_at"], incident["ended_at"], zone, is_dated=incident["is_dated"]), "When"),
        Item(lives.state_in_words(group), "State"),
        Item(account.server, "Server"),
        *(Item("{server} (incident {incident_id})".format_map(row), "Also on") for row in replicas.to_dicts()),
        *(
            Item("{cause} (incident {incident_id}), a separate cause".format_map(row), "Meanwhile")
            for row in beside.to_dicts()
        ),
        *with_text(Item(group.cost, "Cost")),
        *lives.items(group),
        *(
            item
            for item in note_items(notes.for_incident(id_, incident["group_id"]))
            if not is_public or item.label == "Corrected to"
        ),
    ]
    blocks = [Block(f"Incident {id_}: {incident['summary']}", head, incident=group.fields | {"incident_id": id_})]
    blocks += [Block(topic.heading, topic.items) for topic in account.topics()]
    return blocks + postmortem_blocks(lake, group, incident, account.run, zone) if is_public else blocks


def whole_account(lake: Lake, group: IncidentGroup, zone: str, *, names_server: bool) -> list[Item]:
    """What `explain` says, as the lines of one block: the evidence and the fix first, and no incident ids."""
    account = _Account(lake, group.lead, zone, is_public=False)
    items = with_text(
        Item(stretch(group.started_at, group.ended_at, zone) if group.lead["is_dated"] else "", "When"),
        Item(account.server if names_server else account.about, "Server"),
        Item(some(group.servers[1:], 6), "Also on"),
        Item(group.cost, "Cost"),
    )
    for topic in sorted(account.topics(), key=lambda topic: not topic.is_essential):
        for place, item in enumerate(topic.items):
            items.append(item._replace(label="" if place else topic.label) if item.label == "-" else item)
    return items


class _Topic(NamedTuple):
    heading: str
    label: str
    """The heading in a word or two."""
    items: list[Item]
    is_essential: bool = False


class _Account:
    """Everything that the lake holds on one incident."""

    def __init__(self, lake: Lake, incident: Row, zone: str, *, is_public: bool) -> None:
        self._lake, self._incident, self._zone, self._is_public = lake, incident, zone, is_public
        self._is_its = pl.col("incident_id") == incident["incident_id"]
        requests = rows_of(lake, t.REQUESTS, self._is_its, during=(incident["started_at"], incident["ended_at"]))
        self._victims = requests.sort("started_at").head(_VICTIMS).collect().to_dicts()
        run = run_at(lake, incident["server"], incident["started_at"])
        self.run = Run(run or {"model": self._victims[0]["model"] if self._victims else None})
        self.about = " ".join(filter(None, (self.run.get(name) for name in ("engine", "version", "model"))))
        self.server: str = incident["server"] + (f" ({self.about})" if self.about else "")

    def topics(self) -> list[_Topic]:
        incident, run, zone = self._incident, self.run, self._zone
        cause, evidence = CAUSES[incident["cause"]], evidence_of(self._lake, incident).to_dicts()
        factors = [row for row in self._rows(t.FAILURE_FACTORS) if not self._is_public or row["factor"] != "caller"]
        load = _load_items(self._rows(t.LOAD_EFFECTS), has_victims=bool(self._victims))
        requests = [Item(row["statement"]) for row in factors]
        requests += _victim_items(self._victims, zone, is_public=self._is_public)
        advice = with_text(
            Item(incident["next_step"], "Fix"),
            Item(cause.experiment_for(run), "Confirm"),
            Item(cause.will_not_help_for(run), "No use"),
        )
        reports = (row["statement"].rpartition(" ") for row in evidence if row["role"] == "known_issue")
        known_issues = [
            Item(advice, source=url, kind="link") for advice, _, url in reports if url not in incident["next_step"]
        ]
        chain = " → ".join(chain_so_far(cause, incident["affected_requests"]))
        topics = [
            _Topic("What happened", "How", with_text(Item(chain), Item(cause.mechanism))),
            *(
                _Topic(heading.format_map(incident), label, _fact_items(evidence, role), is_essential)
                for role, (heading, label, is_essential) in _ROLES.items()
            ),
            _Topic("Is it the load?", "Load", [] if cause.takes_server_down else list(load)),
            _Topic("Which requests?", "Requests", requests),
            _Topic("What changed?", "Changed", list(_change_items(self._rows(t.RUN_CHANGES), zone))),
            _Topic("How much fits?", "Capacity", [Item(row["statement"]) for row in self._rows(t.CAPACITY_LIMITS)]),
            _Topic("What to do", "Fix", advice, is_essential=True),
            _Topic("Known issues that may apply", "See also", known_issues, is_essential=True),
        ]
        return [topic for topic in topics if topic.items]

    def _rows(self, table: Table) -> list[Row]:
        return rows_of(self._lake, table, self._is_its).collect().to_dicts()


def _fact_items(evidence: list[Row], role: str) -> list[Item]:
    return [Item(row["statement"], source=cited(row)) for row in evidence if row["role"] == role]


def _load_items(effects: list[Row], *, has_victims: bool) -> Iterator[Item]:
    if has_victims and not effects:
        yield Item("Unknown: nothing shows the server's load during these requests. Its log or its metrics would.")
    for symptom in dict.fromkeys(row["symptom"] for row in effects):
        of_symptom = [row for row in effects if row["symptom"] == symptom]
        telling = [row for row in of_symptom if row["loaded_requests"] and row["verdict"] != "too_few_requests"]
        # A full cache and a queue usually come together, and then say the same.
        distinct = {
            (row["loaded_requests"], row["loaded_failures"]): row for row in reversed(telling or of_symptom[:1])
        }
        yield from (Item(row["statement"]) for row in reversed(distinct.values()))
        if (held := of_symptom[0]["cache_time_ratio"]) and any(row["loaded_requests"] for row in of_symptom):
            yield Item(f"While they lasted, those requests held about {held:.0%} of the KV cache that was in use.")


def _victim_items(victims: list[Row], zone: str, *, is_public: bool) -> Iterator[Item]:
    for row in victims:
        traits = [
            f"{name}={row[name]}" for name in ("prompt_tokens", "max_tokens", "temperature") if row[name] is not None
        ]
        traits += [word for word, name in (("structured", "is_structured"), ("streamed", "is_stream")) if row[name]]
        when = f" at {stretch(row['started_at'], None, zone)}" if row["is_dated"] else ""
        text = f"{row['request_id'] or 'A request without an id'}{when} {SYMPTOMS[row['symptom']]}"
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
