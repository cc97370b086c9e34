"""A few minutes of one small server, with an incident that runs across midnight."""

from datetime import UTC, datetime, timedelta

from tests.synthetic.scenario import Incident, Scenario
from tests.synthetic.server import Server

MINUTE = timedelta(minutes=1)
MIDNIGHT = datetime(2025, 11, 4, tzinfo=UTC)
EVE, DAY = "2025-11-03", "2025-11-04"


def server(start, *incidents, name="vllm-0", **options):
    """Each incident is a cause, its first minute and its minutes."""
    planted = [Incident(cause, start + first * MINUTE, length * MINUTE) for cause, first, length in incidents]
    return Server(Scenario(start, planted, name=name, requests_per_s=0.5, background=0, **options))


def across_midnight():
    """Write 4 minutes for the first incident alone, and 8 for both."""
    return server(MIDNIGHT - 6 * MINUTE, ("numerical_corruption", 1.5, 1), ("engine_stall", 5, 2))


def write_noon(folder, day, cause="numerical_corruption", name="vllm-0"):
    """Three minutes at noon, which is too far from the next day to touch it."""
    start = datetime.fromisoformat(f"{day}T12:00Z")
    return server(start, (cause, 1.5, 1), name=name).write(folder, 3 * MINUTE)


def file_states(folder):
    """What changes when a file is written or replaced."""
    statuses = {str(path.relative_to(folder)): path.stat() for path in folder.rglob("*") if path.is_file()}
    return {name: (status.st_ino, status.st_mtime_ns, status.st_size) for name, status in statuses.items()}


def changed_files(folder, before):
    after = file_states(folder)
    return sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
