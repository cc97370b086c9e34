"""Success, latency and capacity for each deployment and its servers."""

from collections import defaultdict

from llmortem.present.report.latency import Latency
from llmortem.present.report.model import Capacity, Service
from llmortem.present.report.scope import Row, Scope
from llmortem.present.report.traffic import Tally, traffic_of

_Key = tuple[str, str | None]


def describe_services(scope: Scope, tally: Tally, latency: Latency) -> list[Service]:
    """Each deployment, followed by its servers."""
    capacity = {(row.pop("deployment"), row.pop("server")): Capacity(**row) for row in scope.rows("capacity")}
    current, previous = _by_service(tally.current), _by_service(tally.previous)
    known: set[_Key] = {*current, *capacity}
    keys = sorted(known, key=lambda key: (key[0], key[1] or ""))
    return [
        Service(
            deployment=key[0],
            server=key[1],
            traffic=traffic_of(current[key]),
            previous_success_rate=traffic_of(previous[key]).success_rate,
            ttft=latency.percentiles("ttft", *key),
            latency=latency.percentiles("latency", *key),
            capacity=capacity.get(key),
        )
        for key in keys
    ]


def _by_service(rows: list[Row]) -> dict[_Key, list[Row]]:
    grouped: dict[_Key, list[Row]] = defaultdict(list)
    for row in rows:
        grouped[row["deployment"], None].append(row)
        grouped[row["deployment"], row["server"]].append(row)
    return grouped
