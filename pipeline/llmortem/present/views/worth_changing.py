"""The short list of settings that are worth changing."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

import polars as pl

from llmortem.catalog.review import Stake
from llmortem.lake.review_tables import WORTH_CHANGING
from llmortem.lake.store import Lake
from llmortem.present.views.document import Block, Item, cited, with_text
from llmortem.present.views.rows import Row, rows_of
from llmortem.text.words import count, some

_MOST_TOLD = 5


@dataclass(frozen=True)
class WorthChanging:
    """One change, for all the replicas that need it. The evidence and the gain are the first one's."""

    rule: str
    stake: Stake
    title: str
    servers: list[str]
    evidence: str
    change: str
    gain: str | None
    path: str | None
    line: int | None


def merged(rows: Iterable[Row]) -> list[WorthChanging]:
    """From rows of `worth_changing`, the most pressing first."""
    entries: dict[tuple[str, str], WorthChanging] = {}
    for row in rows:
        told = {name: row[name] for name in ("rule", "stake", "title", "evidence", "change", "gain", "path", "line")}
        entry = entries.setdefault((row["rule"], row["change"]), WorthChanging(servers=[], **told))
        entry.servers.append(row["server"])
    return sorted(entries.values(), key=lambda entry: (get_args(Stake).index(entry.stake), -len(entry.servers)))


def worth_changing(lake: Lake, covered: pl.DataFrame, *, names_tables: bool) -> list[Block]:
    """For the servers of these rows of `sources`."""
    servers = covered["server"].drop_nulls().unique()
    entries = merged(rows_of(lake, WORTH_CHANGING, pl.col("server").is_in(servers.implode())).collect().to_dicts())
    told = entries[:_MOST_TOLD] if names_tables else entries
    items = []
    for number, entry in enumerate(told, 1):
        where = f", on {some(entry.servers)}" if len(servers) > 1 else ""
        items += with_text(
            Item(f"{entry.title}{where}. {entry.evidence}", f"{number}.", cited(vars(entry))),
            Item(entry.change, "Change"),
            Item(entry.gain or "", "Gain"),
        )
    if rest := len(entries) - len(told):
        items.append(Item(f"The table `worth_changing` has {count(rest, 'more suggestion')}.", ""))
    return [Block("Worth changing", items)] if items else []
