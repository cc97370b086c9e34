"""A week of three deployments, whose blend would meet the objective."""

import json

import pytest

from llmortem.cli.report import report as report_command
from llmortem.errors import LlmortemError
from llmortem.present.render.report import as_markdown
from llmortem.quality.freshness import quiet_sources
from llmortem.settings import Settings
from tests.lakes import analyse, query
from tests.report.commands import invoke
from tests.report.lakes import at, incident, make_lake, report_on, request, run
from tests.telemetry import START, Log

LOOP = {"cause": "repetition_loop", "symptom": "loop", "incident_id": "loop", "is_callers_fault": False}
REFUSED = {"cause": "context_length_exceeded", "http_status": 400, "is_callers_fault": True}


def three_deployments(folder):
    def outcome(name, n):
        return LOOP if name == "coder" and 300 <= n < 312 else REFUSED if name == "chat" and n % 10 == 0 else {}

    hours = {"chat": 168, "coder": 168, "search": 100}
    requests = [
        request(at(minutes=20 * n), name, deployment=name, **outcome(name, n))
        for name, until in hours.items()
        for n in range(-72, 3 * until)
    ]
    steps = [{key: row[key] for key in ("server", "started_at")} for row in requests]
    sources = [
        {"server": name, "deployment": name, "kind": "requests", "first_at": at(days=-1), "last_at": at(hours=until)}
        for name, until in hours.items()
    ]
    return make_lake(
        folder,
        requests=requests,
        sources=sources,
        timeline=steps,
        signals=[step | {"deployment": step["server"], "requests": 1} for step in steps],
        server_runs=[
            run(at(days=-1), at(hours=50), "crash", "chat", deployment="chat"),
            run(at(hours=51), at(hours=168), None, "chat", deployment="chat"),
        ],
        incidents=[
            incident("loop", "repetition_loop", at(hours=100), at(hours=104), "coder", deployment="coder"),
            incident("slow", "engine_slowdown", at(hours=166), at(hours=168), "chat", deployment="chat"),
        ],
        incident_states=[{"incident_id": "slow", "is_open": True}],
    )


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return three_deployments(tmp_path_factory.mktemp("three"))


def week(lake, **settings):
    return report_on(lake, at(), 168, **settings)


def test_the_first_screen_names_who_missed_why_what_is_open_and_who_is_silent(lake):
    report = week(lake)
    first_screen = as_markdown(report).replace("\\", "").partition("## ")[0]
    assert report.current.traffic.success_rate > 0.99
    for words in (
        "1 of 3 deployments missed an objective: coder.",
        "coder: Missed the 99% objective: 97.62%",
        "(12 failed)",
        "Still open on chat since",
        "| search | Met; silent since",
        "3 deployments · 1,308 requests",
        "The period before has only 23 h 40 min of data.",
    ):
        assert words in first_screen


def test_a_deployment_may_have_its_own_objectives(lake):
    own = {"coder": {"success_rate": 0.9}, "search": {"latency_s": 0.001}}
    first = week(lake, objectives={"by_deployment": own}).deployments[0]
    assert (first.deployment, first.current.objectives[1].achieved) == ("search", 0)
    with pytest.raises(ValueError, match="less than 1"):
        Settings(objectives={"by_deployment": {"chat": {"success_rate": 99}}})


def test_sql_has_the_reports_figures(lake):
    columns = "deployment, success_rate, outage_s, missed_requests, budget_spent"
    in_sql = query(lake.root, f"select {columns} from error_budget('{at()}', '{at(days=7)}')")
    periods = sorted((period.deployment, period.current) for period in week(lake).deployments)
    assert in_sql == [
        (
            name,
            pytest.approx(now.traffic.success_rate),
            now.outage_s,
            now.missed_requests,
            now.objectives[0].budget_spent,
        )
        for name, now in periods
    ]
    assert in_sql[0][2:4] == (3660, 2)


def test_one_deployments_report_holds_no_other(lake):
    options = ("--lake", lake.root, "--week", "2026-W51", "--format", "json", "--deployment")
    printed = invoke(report_command, *options, "coder").stdout
    assert (json.loads(printed)["current"]["traffic"]["requests"], "chat" in printed) == (504, False)
    with pytest.raises(LlmortemError, match="It has chat, coder, search"):
        invoke(report_command, *options, "code")


def test_a_deployment_that_falls_silent_is_quiet_although_its_source_goes_on(tmp_path):
    for name, until in (("chat", 600), ("coder", 5 * 3600)):
        Log().launch(model=f"org/{name}").stats(10, until).save(tmp_path / "in" / name / "server.log")
    settings = Settings(sources=[{"path": str(tmp_path / "in"), "quiet_after_hours": 3}])
    analyse(tmp_path / "lake", settings=settings)
    (said,) = quiet_sources(make_lake(tmp_path / "lake"), settings, START.replace(hour=15))
    assert said.startswith("chat has been quiet for 4 h 50 min")
