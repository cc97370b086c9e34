"""What `run` prints first: each incident with its time, its main facts and the next step."""

from collections import Counter

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.lake import tables as t
from llmortem.lake.notes import load_notes
from llmortem.lake.store import Lake
from llmortem.present.views.coverage import unread_files
from llmortem.present.views.document import Block, Item, cited, stretch, with_text
from llmortem.present.views.groups import IncidentGroup, merge_replicas, worst_first
from llmortem.present.views.incident import note_items, whole_account
from llmortem.present.views.latency import latency_items
from llmortem.present.views.life import Lives
from llmortem.present.views.rows import SLACK, evidence_of, rows_of, span_of
from llmortem.present.views.standing import Standing, outcomes_in
from llmortem.settings import Settings
from llmortem.text.words import count

_MOST_TOLD, _MOST_FACTS = 8, 3


def covered_incidents(lake: Lake, covered: pl.DataFrame, paths: list[str] | None = None) -> pl.DataFrame:
    """The incidents on the servers and in the times that these rows of `sources` cover, or that cite these files."""
    first, last = span_of(covered)
    spans = covered.group_by("server", "deployment").agg(pl.col("first_at").min(), pl.col("last_at").max())
    is_then = (pl.col("started_at") <= pl.col("last_at") + SLACK) & (pl.col("ended_at") >= pl.col("first_at") - SLACK)
    incidents = lake.read(t.INCIDENTS)
    near = (
        incidents.clear()
        if first is None
        else incidents.filter(pl.col("ended_at") >= first - SLACK, pl.col("started_at") <= last + SLACK)
    )
    is_shared = (pl.col("deployment") == pl.col("deployment_right")).fill_null(True)
    pairs = (
        near.join(spans, on="server"),
        near.join(spans.filter(pl.col("server").is_null()), how="cross").filter(is_shared),
    )
    found = [rows.filter(is_then)["incident_id"] for rows in pairs]
    if paths:
        cites = (pl.col("path").is_in(paths), pl.col("role").is_in(["for", "consequence"]))
        found.append(rows_of(lake, t.EVIDENCE, *cites).select("incident_id").collect().to_series())
    return incidents.filter(pl.col("incident_id").is_in(pl.concat(found).implode())).sort("started_at", "cause")


def summary_of(
    lake: Lake,
    incidents: pl.DataFrame,
    covered: pl.DataFrame,
    settings: Settings,
    *,
    paths: list[str] | None = None,
    in_full: bool = False,
) -> list[Block]:
    """`paths` are the files that were given. `in_full` is for a reader who cannot ask `explain` afterwards."""
    zone, lives = settings.report_timezone, Lives(lake, settings)
    groups = worst_first(merge_replicas(incidents.to_dicts(), load_notes(lake)))
    # The only server of a paste has no name worth showing: it is named after a file or a folder.
    names_server = not in_full or covered["server"].drop_nulls().n_unique() > 1
    standing, scope = (
        Standing(lake, covered, outcomes_in(lake, covered)),
        _scope(covered, zone, names_server=names_server),
    )
    unread = unread_files(lake, paths) if paths else 0
    blocks = [
        Block(f"{count(len(groups), 'incident')}{scope}") if groups else _without_incidents(standing, unread, scope)
    ]
    blocks[0].items += standing.items(names_server=names_server)
    if not groups and standing.was_serving():
        blocks[0].items += latency_items(lake, covered)
    for number, group in enumerate(groups[:_MOST_TOLD], 1):
        block = describe_group(lives, group, f"{number}. ")
        if in_full:
            block.items = [*whole_account(lake, group, zone, names_server=names_server), *lives.items(group)]
        blocks.append(block)
    if rest := groups[_MOST_TOLD:]:
        causes = ", ".join(f"{n:,} {cause}" for cause, n in Counter(group.cause for group in rest).items())
        remedy = "`llmortem run` keeps them for `llmortem explain`." if in_full else "`llmortem incidents` lists all."
        blocks.append(Block(f"{count(len(rest), 'smaller incident')} not shown: {causes}. {remedy}", tone="aside"))
    return blocks


def _scope(covered: pl.DataFrame, zone: str, *, names_server: bool) -> str:
    servers = covered["server"].drop_nulls().unique().sort()
    where = f" on {servers[0]}" if len(servers) == 1 else f" on {len(servers)} servers" if len(servers) else ""
    dated = covered.filter(pl.col("clock_basis") != "file_date")
    return where * names_server + ("" if dated.is_empty() else ", " + stretch(*span_of(dated), zone))


def _without_incidents(standing: Standing, unread: int, scope: str) -> Block:
    """The only place that says "No incidents": all was read, every failure is accounted for, and a server served."""
    if starts := standing.unfinished_starts.height:
        who = "the server" if starts == 1 else f"{starts:,} servers"
        return Block(f"Not ready: {who} did not finish starting{scope}", tone="warning")
    if unread:
        rest = [Item(f"The rest shows no incident{scope}.")] if standing.covered.height else []
        return Block(f"Incomplete: {count(unread, 'file')} could not be read, as listed below", rest, "warning")
    if failures := sum(standing.unexplained["records"]):
        return Block(f"Unexplained: {count(failures, 'failure')} with no known cause{scope}", tone="warning")
    if not standing.was_serving():
        more = Item("The data shows no fault, but also no request, no gauges and no server that got ready.")
        return Block(f"Inconclusive: no server was seen serving{scope}", [more], "warning")
    return Block(f"No incidents in what was read{scope}", tone="good")


def describe_group(lives: Lives, group: IncidentGroup, prefix: str = "") -> Block:
    """An incident in a few lines: its cause, when and where, the main facts, and the next step."""
    lake, zone, lead = lives.lake, lives.settings.report_timezone, group.lead
    evidence = evidence_of(lake, lead)
    # A consequence is what the user noticed, so one is always among the facts.
    facts = evidence.filter(pl.col("role") == "consequence").head(1)
    facts = pl.concat(
        [evidence.filter(pl.col("role") == "for").head(_MOST_FACTS + group.is_slowdown - facts.height), facts]
    )
    when = stretch(group.started_at, group.ended_at, zone, is_dated=lead["is_dated"])
    # A slowdown's summary repeats its first facts.
    summary = (
        f"{CAUSES[lead['cause']].title}{group.spread and ', ' + group.spread}." if group.is_slowdown else group.summary
    )
    where = f"On {lead['server']}: " * (len(group.members) > 1 and not group.is_slowdown)
    return Block(
        f"{prefix}{lead['cause']} ({lead['confidence']}). {summary}",
        [
            Item(f"{when} on {', '.join(group.servers[:4])}{' and more' * (len(group.servers) > 4)}", "When"),
            *with_text(Item(group.cost, "Cost")),
            *(
                Item(where * (n == 0) + row["statement"], "" if n else "Why", cited(row))
                for n, row in enumerate(facts.iter_rows(named=True))
            ),
            *lives.items(group),
            *(item for note in group.notes[:1] for item in note_items(note)),
            Item(lead["next_step"], "Fix"),
            Item(f"llmortem explain {lead['incident_id']}", "More"),
        ],
        "bad",
        group.fields,
    )
