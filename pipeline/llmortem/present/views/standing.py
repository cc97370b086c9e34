"""What stands between a run and "No incidents", and the failures that are in no incident."""

from dataclasses import dataclass

import polars as pl

from llmortem.lake import tables as t
from llmortem.lake.store import Lake
from llmortem.present.views.document import Item, cited
from llmortem.present.views.rows import SLACK, rows_of, span_of
from llmortem.text.words import count, percent

_OUTCOME, _KIND = pl.col("outcome"), pl.col("kind")
_KINDS = {
    "request": "request",
    "access_line": "failed access line",
    "logged_error": "logged error",
    "counted_request": "counted request",
    "outage": "outage",
}
_QUOTED_CHARS = 100
_MOST_LISTED = 5


def outcomes_in(lake: Lake, covered: pl.DataFrame) -> pl.DataFrame:
    """The rows of `outcomes` on the servers and in the time that these rows of `sources` cover."""
    if covered.is_empty():
        return t.OUTCOMES.frame()
    first, last = span_of(covered)
    is_shared = pl.col("server").is_null() & pl.col("deployment").is_in(covered["deployment"].implode()).fill_null(True)
    is_theirs = pl.col("server").is_in(covered["server"].implode()) | is_shared
    is_then = (pl.col("first_at") <= last + SLACK) & (pl.col("last_at") >= first - SLACK)
    return rows_of(lake, t.OUTCOMES, is_then, is_theirs).sort("first_at", "path", "line").collect()


@dataclass(frozen=True)
class Standing:
    """How the servers that some rows of `sources` cover did, apart from their incidents."""

    lake: Lake
    covered: pl.DataFrame
    outcomes: pl.DataFrame

    @property
    def unfinished_starts(self) -> pl.DataFrame:
        return self.outcomes.filter(_KIND == "start", _OUTCOME == "unexplained")

    @property
    def unexplained(self) -> pl.DataFrame:
        return self.outcomes.filter(_KIND != "start", _OUTCOME == "unexplained")

    def was_serving(self) -> bool:
        """Whether a server got ready, took a request or reported its gauges."""
        if self.covered.is_empty():
            return False
        first, last = span_of(self.covered)
        is_theirs = pl.col("server").is_in(pl.concat([self.covered["server"], self.covered["deployment"]]).implode())
        is_active = (pl.col("requests") > 0) | (pl.col("http_requests") > 0)
        is_active |= pl.any_horizontal(pl.col("running", "kv_usage_ratio", "generation_tokens_per_s").is_not_null())
        is_then = pl.col("started_at").is_between(first - SLACK, last)
        was_up = (pl.col("ready_at") <= last + SLACK) & (pl.col("ended_at") >= first).fill_null(True)
        signs = (
            rows_of(self.lake, t.TIMELINE, is_theirs, is_then, is_active, during=(first, last)),
            rows_of(self.lake, t.SERVER_RUNS, is_theirs, was_up),
            rows_of(self.lake, t.SIGNALS, is_theirs, is_then, pl.col("requests") > 0, during=(first, last)),
        )
        return any(rows.head(1).collect().height for rows in signs)

    def items(self, *, names_server: bool) -> list[Item]:
        """A line for each start that never got ready, for what nothing explains, and for the background."""
        starts = [
            Item(f"{row['server']}: " * names_server + row["message"], "Start", cited(row))
            for row in self.unfinished_starts.head(_MOST_LISTED).iter_rows(named=True)
        ]
        unexplained = [
            Item(f"{counted(row['kind'], row['records'])}; the first: {quoted(row['message'])}", "Open", cited(row))
            for row in first_of_each(self.unexplained, "kind").iter_rows(named=True)
        ]
        return [*starts, *unexplained, *self._background()]

    def _background(self) -> list[Item]:
        rows = self.outcomes.filter(_OUTCOME == "background")
        if rows.is_empty():
            return []
        # One failure may show as a request, an access line and a logged error.
        causes = (
            rows.group_by("cause", "kind")
            .agg(pl.col("records").sum())
            .group_by("cause")
            .agg(pl.col("records").max())
            .sort("records", "cause", descending=[True, False])
        )
        first, last = span_of(pl.concat(frame.select("first_at", "last_at") for frame in (rows, self.covered)))
        places = pl.concat([self.covered["server"], self.covered["deployment"]]).implode()
        is_theirs = pl.col("server").is_in(places) & pl.col("started_at").is_between(first - SLACK, last)
        traffic = rows_of(self.lake, t.TIMELINE, is_theirs, during=(first, last))
        failed = sum(causes["records"])
        total = max(failed, *traffic.select(pl.col("requests", "http_requests").sum()).collect().row(0))
        listed = ", ".join(f"{number:,} {cause}" for cause, number in causes.iter_rows())
        share = f"{percent(failed / total, 1)} of {total:,} requests"
        text = f"{share} failed at a low, steady rate, outside any incident: {listed}."
        return [Item(text, "Background")]


def first_of_each(outcomes: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """The first row for each of these keys, with the `records` of all."""
    firsts = pl.col("message", "path", "line").first()
    return outcomes.group_by(*keys, maintain_order=True).agg(firsts, pl.col("records").sum())


def counted(kind: str, records: int) -> str:
    return count(records, _KINDS[kind])


def quoted(message: str | None) -> str:
    message = message or ""
    return f"“{message[:_QUOTED_CHARS]}{'…' * (len(message) > _QUOTED_CHARS)}”"
