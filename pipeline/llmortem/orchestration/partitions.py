"""The days that a lake has data for, as Dagster's partitions."""

from itertools import groupby

import dagster as dg

from llmortem.lake.staged import FINDINGS
from llmortem.lake.store import Lake
from llmortem.lake.tables import REQUESTS
from llmortem.orchestration.history import RANGE_TAGS

# A calendar's partitions are fixed when the code is loaded, and data may be years older than that.
DAYS = dg.DynamicPartitionsDefinition(name="days")
CATCH_UP_TAG = "llmortem/catch_up"
"""A `days` run with this tag works only on what is out of date. Any other is a backfill, and does its days again."""


def register_days(instance: dg.DagsterInstance, lake: Lake) -> None:
    """Give each day its partition. Dagster orders them as they were added, so those after a late one are added anew."""
    known = list(instance.get_dynamic_partitions("days"))
    days = sorted({*known, *lake.days(REQUESTS), *lake.manifest().marked})
    kept = next((n for n, day in enumerate(known) if day != days[n]), len(known))
    for day in known[kept:]:
        instance.delete_dynamic_partition("days", day)
    if days[kept:]:
        instance.add_dynamic_partitions("days", days[kept:])


def ranges_to_catch_up(instance: dg.DagsterInstance, lake: Lake) -> list[dict[str, str]]:
    """The run tags for each unbroken range of days that are out of date, or that only `llmortem run` has worked on."""
    manifest = lake.manifest()
    unseen = set(lake.days(REQUESTS)) - instance.get_materialized_partitions(dg.AssetKey(FINDINGS.name))
    due = {*manifest.days_at("correlate"), *manifest.days_at("diagnose"), *unseen}
    stretches = groupby(instance.get_dynamic_partitions("days"), due.__contains__)
    ranges = [list(days) for is_due, days in stretches if is_due]
    return [dict(zip(RANGE_TAGS, (days[0], days[-1]), strict=True)) | {CATCH_UP_TAG: "true"} for days in ranges]
