"""`llmortem init` and `llmortem prune`."""

import os
import shlex
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from llmortem.cli.options import ConfigOption, LakeOption, WaitOption, open_project
from llmortem.errors import LlmortemError
from llmortem.text.names import expanded
from llmortem.text.words import count

DAGSTER_YAML = """telemetry:
  enabled: false

# The web page would open with a newsletter form.
nux:
  enabled: false

# One run writes to the lake at a time, so the others may as well wait in the queue.
concurrency:
  runs:
    max_concurrent_runs: 1

# Frees the queue from a run whose process was killed.
run_monitoring:
  enabled: true
  max_runtime_seconds: 21600

# One database for all runs. By default each run has a file of its own, which stays when the run is deleted.
event_log_storage:
  module: dagster._core.storage.event_log
  class: ConsolidatedSqliteEventLogStorage
  config:
    base_dir:
      env: DAGSTER_HOME

retention:
  sensor:
    purge_after_days: 7
"""
_WORKSPACE_YAML = "load_from:\n  - python_module: llmortem.definitions\n"


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="[FOLDER]", help="Where to write. Default: here.", show_default=False)
    ] = Path(),
    source: Annotated[
        list[str] | None,
        typer.Option("--source", metavar="PATH", help="A folder, glob or URL to read. May be repeated."),
    ] = None,
    lake: LakeOption = None,
) -> None:
    """Write a commented llmortem.toml and a Dagster home. Files that exist are kept."""
    from llmortem.cli.settings_template import settings_template
    from llmortem.settings import CONFIG_NAME

    folder = folder.absolute()
    text = settings_template(
        [path if "://" in path else str(expanded(path).absolute()) for path in source or []],
        str(lake.absolute()) if lake else None,
    )
    files = {CONFIG_NAME: text, "workspace.yaml": _WORKSPACE_YAML, "dagster_home/dagster.yaml": DAGSTER_YAML}
    for name, content in files.items():
        path = folder / name
        if path.exists():
            print(f"Kept {path}")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content, encoding="utf-8")
            print(f"Wrote {path}")
            if content is DAGSTER_YAML:
                _create_dagster_databases(path.parent)
    dagster = shlex.quote(str(Path(sys.executable).with_name("dagster")))
    print(f"\n{'Now' if source else f'List your [[sources]] in {CONFIG_NAME}. Then'}, in {folder}:")
    print("  llmortem run    # one batch, as cron would run it")
    home = shlex.quote(str(folder / "dagster_home"))
    print(f"  DAGSTER_HOME={home} {dagster} dev    # the sensor, schedules and web page")


def _create_dagster_databases(home: Path) -> None:
    """The daemon and the web server would both do it as they start, and can leave one that never opens again."""
    from dagster import DagsterInstance

    os.environ["DAGSTER_HOME"] = str(home)
    DagsterInstance.get().dispose()


def prune(
    days: Annotated[
        int | None, typer.Option("--days", metavar="N", min=1, help="Days of detail to keep. Default: retention.days.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    wait: WaitOption = 0,
    lake: LakeOption = None,
    config: ConfigOption = None,
) -> None:
    """Delete old log records, samples and requests. Incidents, evidence, runs and the timeline stay."""
    from llmortem.lake.opening import open_for_writing
    from llmortem.settings import MIB
    from llmortem.upkeep.prune import prune as prune_lake

    store, settings = open_project(lake, config)
    store.require()
    days = days or settings.retention.days
    if days is None:
        raise LlmortemError("Say how much to keep: pass --days, or set `days` under [retention] in llmortem.toml.")
    keep_from = datetime.now(UTC).date() - timedelta(days=min(days, 20_000))
    with open_for_writing(store, wait):
        pruned = prune_lake(store, keep_from, is_dry_run=dry_run)
    amount = f"{count(len(pruned.days), 'day')} before {keep_from}, {pruned.size_bytes / MIB:,.1f} MiB"
    print(f"{'Would delete' if dry_run else 'Deleted'} the detail of {amount}.")
