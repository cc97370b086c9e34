"""One deployment, from a dropped file to a backfill. It is one test, since each step needs those before."""

import shutil

from llmortem.lake.tables import TABLES
from tests.lakes import assert_same_contents, command, query
from tests.operation.deployment import METADATA, REPOSITORY, deployed, metadata
from tests.operation.killer import run_steps
from tests.operation.servers import listeners
from tests.operation.telemetry import changed_files, file_states, write_noon

_SCHEDULE = """[schedule]
poll_seconds = 1
intake_minutes = 0
"""
_RANGE = ("dagster/asset_partition_range_start", "dagster/asset_partition_range_end")


def day_ranges(runs):
    return [tuple(run["tags"].get(tag, run["tags"].get("dagster/partition")) for tag in _RANGE) for run in runs]


def test_an_operators_first_days(tmp_path):
    assert command("init", tmp_path, "--source", tmp_path / "in").returncode == 0
    # Two processes that create these at once can break them.
    assert {path.name for path in tmp_path.rglob("*.db")} == {"runs.db", "schedules.db", "event_log.db"}
    config = tmp_path / "llmortem.toml"
    config.write_text(config.read_text().replace("[schedule]\n", _SCHEDULE))
    write_noon(tmp_path / "in", "2025-11-05")
    run_steps(tmp_path / "llmortem-lake", tmp_path / "in")
    with deployed(tmp_path) as dagster:
        the_graph_loads(dagster)
        stop_the_schedules(dagster)
        dropped_files_become_an_incident(dagster)
        assets_have_row_counts(dagster)
        a_failed_check_names_the_file(dagster)
        a_backfill_restores_its_days(dagster)
        assert set().union(*map(listeners, dagster.servers)) == {"127.0.0.1"}
    assert not (tmp_path / "dagster_home/.telemetry").exists()


def the_graph_loads(dagster):
    nodes = dagster.ask("{ assetNodes { assetKey { path } isPartitioned dependencyKeys { path } } }")
    by_name = {node["assetKey"]["path"][0]: node for node in nodes}
    assert set(by_name) >= {*TABLES, "staged_records", "findings", "weekly_report"}
    assert {"path": ["findings"]} in by_name["incidents"]["dependencyKeys"]
    assert [by_name[name]["isPartitioned"] for name in ("files", "log_events", "findings")] == [False, True, True]


def stop_the_schedules(dagster):
    """They are on from the start. They are tested apart, and must not fall due in between."""
    schedules = dagster.ask(
        "query($r: RepositorySelector!) { schedulesOrError(repositorySelector: $r) { ... on Schedules { "
        "results { scheduleState { id status } } } } }",
        r=REPOSITORY,
    )["results"]
    assert [schedule["scheduleState"]["status"] for schedule in schedules] == ["RUNNING"] * 4
    stop = "mutation($id: String) { stopRunningSchedule(id: $id) { __typename ... on PythonError { message } } }"
    for schedule in schedules:
        answer = dagster.ask(stop, id=schedule["scheduleState"]["id"])
        # The daemon may be storing the schedule's first state at the same moment.
        if "already present" in answer.get("message", ""):
            answer = dagster.ask(stop, id=schedule["scheduleState"]["id"])
        assert answer == {"__typename": "ScheduleStateResult"}


def dropped_files_become_an_incident(dagster):
    before = file_states(dagster.lake.root / "tables")
    write_noon(dagster.folder / "coming", "2025-11-03", "repetition_loop", "late")
    with (dagster.folder / "coming/late/requests-2025-11-03.jsonl").open("a") as trace:
        trace.write('{"cut short\n' * 9)
    (dagster.folder / "coming/late").rename(dagster.folder / "in/late")
    runs = dagster.runs_until("verdicts")
    assert ("repetition_loop",) in query(dagster.lake.root, "select cause from incidents")
    assert [run["jobName"] for run in runs] == ["intake", "days", "verdicts"]
    # Dagster also learns of the day that `run` had done, and leaves its files alone.
    assert day_ranges(runs[1:2]) == [("2025-11-03", "2025-11-05")]
    assert [name for name in changed_files(dagster.lake.root / "tables", before) if "11-05" in name] == []


def assets_have_row_counts(dagster):
    """Dagster records the days of one run in any order."""
    days = {day: f"logged_at::date = '{day}'" for day in ("2025-11-03", "2025-11-05")}
    for table, partitions in (("log_events", days), ("requests", {None: "true"}), ("incidents", {None: "true"})):
        events = dagster.ask(
            f"query($key: AssetKeyInput!) {{ assetOrError(assetKey: $key) {{ ... on Asset {{ "
            f"assetMaterializations(limit: {len(partitions)}) {{ partition {METADATA} }} }} }} }}",
            key={"path": [table]},
        )["assetMaterializations"]
        assert {event["partition"]: metadata(event)["dagster/row_count"] for event in events} == {
            partition: query(dagster.lake.root, f"select count(*) from {table} where {rows}")[0][0]
            for partition, rows in partitions.items()
        }


def a_failed_check_names_the_file(dagster):
    assert dagster.check("requests", "expectations")[0] == "SUCCEEDED"
    status, facts = dagster.check("files", "expectations")
    assert status == "FAILED"
    assert "in/late/requests-2025-11-03.jsonl: More than 1%" in facts["files"]


def a_backfill_restores_its_days(dagster):
    before, expected = len(dagster.runs()), shutil.copytree(dagster.lake.root, dagster.folder / "expected")
    for day in ("2025-11-03", "2025-11-05"):
        dagster.lake.published(TABLES["metric_samples"], day).unlink()
    launched = dagster.ask(
        "mutation($p: LaunchBackfillParams!) { launchPartitionBackfill(backfillParams: $p) { __typename } }",
        p={
            "selector": {"partitionSetName": "days_partition_set", "repositorySelector": REPOSITORY},
            "partitionNames": ["2025-11-03", "2025-11-05"],
        },
    )
    assert launched == {"__typename": "LaunchBackfillSuccess"}
    runs = dagster.runs_until("verdicts", before)
    assert day_ranges(runs[:-1]) == [("2025-11-03", "2025-11-05")]
    assert_same_contents(dagster.lake.root, expected)
