"""Opens a lake for a comparison, and finds a server or deployment in it."""

from dataclasses import replace
from datetime import timedelta

import polars as pl

from llmortem.cli.sql_library import suggestion
from llmortem.compare.before_after import RolloutHistory
from llmortem.compare.sides import Side
from llmortem.errors import LlmortemError
from llmortem.lake.store import Lake
from llmortem.lake.tables import SIGNALS
from llmortem.text.words import some

# A source's last record may be the start of a request, which ends later.
AFTER_LAST = timedelta(minutes=30)


def open_history(lake: Lake) -> RolloutHistory:
    lake.require()
    history = RolloutHistory(lake)
    if not history.spans:
        raise LlmortemError(f"The lake at {lake.root} has no data yet. Add some with `llmortem run PATH`.")
    if not lake.days(SIGNALS):
        raise LlmortemError("This lake was written by an earlier release. Run `llmortem rebuild` once.")
    return history


def whole_side(history: RolloutHistory, name: str) -> Side:
    """A server or deployment, over all of its time."""
    is_deployment = name in history.spans
    rows = history.sources.filter(pl.col("deployment" if is_deployment else "server") == name)
    if rows.is_empty():
        names = [*history.spans, *sorted(set(history.sources["server"].drop_nulls()) - set(history.spans))]
        hint = suggestion(name, names) or f" It has {some(names, 8)}."
        raise LlmortemError(f"{name!r} is no server or deployment in the lake, and no file or folder.{hint}")
    deployment, first, last = rows.select(pl.min("deployment"), pl.min("first_at"), pl.max("last_at")).row(0)
    side = history.side(deployment, first.replace(second=0, microsecond=0), last + AFTER_LAST)
    return replace(side, name=name, servers=None if is_deployment else (name,))
