"""The rows that this package works on one at a time. Times are microseconds since 1970.

Each is a row of a frame that has these columns, and maybe more.
"""

from collections import defaultdict
from datetime import datetime
from typing import Any, TypedDict, TypeVar, cast

import polars as pl

from llmortem.catalog.model import Confidence

Row = TypeVar("Row")


class RunRow(TypedDict):
    """A row of `server_runs`, with what the run served."""

    server: str
    deployment: str
    started_at: datetime
    start: int
    ready: int | None
    end: int | None
    last_seen: int
    end_reason: str | None
    is_start_seen: bool
    model: str | None
    args: str | None
    path: str | None
    line: int | None
    end_path: str | None
    end_line: int | None
    requests: int
    access: int
    """Access lines for inference routes."""
    answers: int
    """Requests whose text was examined."""
    garbage: int
    token_zero: int
    """The garbage answers that consist of token 0."""


class Finding(TypedDict):
    id: int
    day: int
    scope: str
    server: str | None
    deployment: str | None
    place: str
    """The server, else the deployment, else "host"."""
    cause: str
    symptom: str
    confidence: Confidence
    rule: str | None
    parameters: str | None
    statement: str
    start: int
    end: int
    is_dated: bool
    run: int | None
    """The start of the run that it falls in."""
    run_end_reason: str | None
    needs_support: bool
    path: str | None
    line: int | None


class StartSign(Finding, total=False):
    """A finding of detect/start_signs.py, with its parameters as keys."""

    phase: str | None
    probe: str
    answer: str | None
    times: int | None
    code: int | None
    lived_s: int | None
    restarts: int | None
    limit_s: int | None


class Incident(TypedDict):
    incident_id: str
    group_id: str
    place: str
    deployment: str
    cause: str
    confidence: Confidence
    start: int
    end: int
    run: int | None
    kinds: list[str]
    """The kinds of source that cover it."""
    affected_requests: int | None
    slowed_requests: int | None
    occurrences: int
    wordings: int
    replicas: int
    replicas_hit: int


class Tally(TypedDict):
    """An incident's findings of one kind: the one to cite, with the `weight` of all."""

    is_claimed: bool
    scope: str
    symptom: str
    statement: str
    request_id: str | None
    rule: str | None
    parameters: str | None
    has_text: bool | None
    start: int
    weight: float
    path: str | None
    line: int | None


def rows_as(frame: pl.DataFrame, _: type[Row]) -> list[Row]:
    return cast(list[Row], frame.to_dicts())


def rows_by(frame: pl.DataFrame, key: str, row_type: type[Row]) -> dict[Any, list[Row]]:
    """The rows for each value of a column, in their order. A value that no row has gives an empty list."""
    found: dict[Any, list[Row]] = defaultdict(list)
    for value, row in zip(frame[key], rows_as(frame, row_type), strict=True):
        found[value].append(row)
    return found
