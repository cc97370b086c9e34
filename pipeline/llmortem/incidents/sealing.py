"""Which days a batch weighs again, and which incidents stay as they are.

Every step of weighing looks at most a day ahead or back. So new data can change only the incidents within two days of
it: one for the background, and one more for a fault that recurs. The others are sealed, and keep their rows.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import polars as pl

from llmortem.incidents.spans import DAY, END, HOUR, START

_REACH_DAYS = 2
_ID = pl.col("incident_id")
# A failure that an incident explains may begin before the incident does.
_FIRST_DAY, _LAST_DAY = ((START.min() - HOUR) // DAY).over("group_id"), ((END.max() + HOUR) // DAY).over("group_id")


def digests(days: dict[int, str], key: str, influences: Iterable[tuple[int, int, object]]) -> dict[str, str]:
    """For each day, a digest of what its incidents depend on besides findings: `key`, and what holds in some time."""
    on_day: dict[int, list[str]] = defaultdict(list)
    for start, end, influence in influences:
        for day in range(start // DAY, end // DAY + 1):
            on_day[day].append(repr(influence))
    texts = {day: repr((key, sorted(on_day[number]))) for number, day in days.items()}
    return {day: hashlib.blake2b(text.encode(), digest_size=6).hexdigest() for day, text in texts.items()}


def _widened(days: Collection[int], by: int) -> frozenset[int]:
    return frozenset(day + shift for day in days for shift in range(-by, by + 1))


def _touching(incidents: pl.DataFrame, days: Collection[int]) -> pl.DataFrame:
    """The incidents whose group lies partly in these days, each with the `days` of that group."""
    rows = incidents.with_columns(days=pl.int_ranges(_FIRST_DAY, _LAST_DAY + 1))
    return rows.filter(pl.col("days").list.eval(pl.element().is_in(list(days))).list.any())


@dataclass(frozen=True)
class Reopened:
    near_changes: frozenset[int]
    """The days that the changes can reach."""
    days: frozenset[int]
    """Those, and all days of the incidents that they touch. These are weighed again."""
    sealed: pl.DataFrame
    """The published incidents that stay."""

    @classmethod
    def by(cls, changed: Collection[int], published: pl.DataFrame) -> "Reopened":
        """`published` are the rows of `incidents`, with `start` and `end`."""
        near = _widened(changed, _REACH_DAYS)
        touched = _touching(published, near)
        days = near.union(*touched["days"].to_list())
        return cls(near, days, published.join(touched, on="incident_id", how="anti", maintain_order="left"))

    @property
    def days_to_read(self) -> frozenset[int]:
        """With a day on either side, against which the background is judged."""
        return _widened(self.days, 1)

    def sealed_ids(self, incidents: pl.DataFrame) -> dict[str, str]:
        """For each newly weighed incident that is all or part of a sealed one, the id of that one."""
        outside = incidents.join(_touching(incidents, self.near_changes), on="incident_id", how="anti")
        sealed = self.sealed.select("cause", place="server", id="incident_id", since="start", until="end")
        pairs = outside.join(
            sealed.filter((pl.col("until") // DAY + 2) >= min(self.days, default=0)), on=["place", "cause"]
        )
        best = (
            pairs.filter((pl.col("id") == _ID) | ((pl.col("since") <= END) & (pl.col("until") >= START)))
            .sort(pl.col("id") != _ID, (pl.col("until") - END).abs(), "id")
            .unique("incident_id", keep="first")
        )
        return dict(best.select("incident_id", "id").iter_rows())

    def with_sealed(self, published: pl.DataFrame, fresh: pl.DataFrame) -> pl.DataFrame:
        """For a table by incident: the sealed incidents' rows, and the fresh ones."""
        return pl.concat([published.filter(_ID.is_in(self.sealed["incident_id"].implode())), fresh])

    def with_other_days(self, published: pl.DataFrame, fresh: pl.DataFrame) -> pl.DataFrame:
        """For a table by time: the fresh rows of the days that were weighed, and the published rows of the others."""
        is_weighed = (pl.col("first_at").cast(pl.Int64) // DAY).is_in(list(self.days))
        return pl.concat([published.filter(~is_weighed), fresh.filter(is_weighed)])
