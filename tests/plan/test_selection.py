"""Which rows a plan leaves out."""

import random
from datetime import UTC, datetime, timedelta

import duckdb

from llmortem.plan.selection import _is_within


def test_a_row_is_left_out_if_any_stretch_of_its_server_holds_it():
    start, draw = datetime(2026, 3, 2, tzinfo=UTC), random.Random(1)
    rows = f"""select n, timestamptz '{start}' + to_minutes(n) as _at, _server
        from range(100) as minutes (n), (values ('a'), ('b')) as servers (_server)"""
    for count in (0, 1, 2, 5, 12, 30):
        spans = [(draw.choice([None, "a"]), at, at + draw.randint(1, 9)) for at in draw.choices(range(100), k=count)]
        test = _is_within([(name, tuple(start + timedelta(minutes=n) for n in edges)) for name, *edges in spans])
        held = {(n, server) for name, *edges in spans for n in range(*edges) for server in name or "ab" if n < 100}
        assert set(duckdb.sql(f"select n, _server from ({rows}) where {test}").fetchall()) == held
