"""How many cores and how much memory this process may use. In a container, those are the container's limits."""

from functools import cache
from typing import NamedTuple

from llmortem.lake.engine import open_database

# polars and DuckDB spread one task over further cores themselves.
_MOST_TASKS = 8
_TASK_BYTES = 700 << 20


class Machine(NamedTuple):
    cores: int
    memory_bytes: int


@cache
def machine() -> Machine:
    """DuckDB's defaults follow the cgroup's limits. Its memory is four fifths of what there is."""
    with open_database() as connection:
        limits = "select current_setting('threads'), parse_formatted_bytes(current_setting('memory_limit'))"
        return Machine(*connection.execute(limits).fetchall()[0])


def task_slots() -> int:
    """How many tasks may run at once."""
    return max(min(machine().cores, machine().memory_bytes // _TASK_BYTES, _MOST_TASKS), 1)
