"""The Dagster code location: `dagster dev -m llmortem.definitions`.

Settings come from $LLMORTEM_CONFIG, else from llmortem.toml in the working folder, in $DAGSTER_HOME or beside it.
"""

from llmortem.orchestration import automation, jobs, notifications
from llmortem.orchestration.resource import BatchResource, find_settings

__all__ = ["defs"]

defs = jobs.definitions(
    BatchResource(),
    [jobs.INTAKE, jobs.DAYS, jobs.VERDICTS, jobs.BATCH, jobs.REPORT, jobs.FRESHNESS, jobs.tidy_history],
    sensors=[*automation.sensors(find_settings), notifications.failure_sensor(find_settings)],
    schedules=automation.schedules(find_settings),
)
