import json

import pytest

from llmortem.cli.report import report
from llmortem.errors import LlmortemError
from tests.report.commands import invoke
from tests.report.lakes import at, make_lake, request


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """One request on a Wednesday, and two late on the Sunday, which is Monday in Tokyo."""
    moments = [at(days=2), at(days=6, hours=20), at(days=6, hours=21)]
    timeline = [{"server": "a", "started_at": moment, "requests": 1} for moment in moments]
    return make_lake(tmp_path_factory.mktemp("lake"), requests=list(map(request, moments)), timeline=timeline)


@pytest.mark.parametrize(
    ("options", "week", "since", "until", "requests"),
    [
        ("", "2026-W51", "2026-12-14T00:00:00", "2026-12-21T00:00:00", 3),
        ("--timezone Asia/Tokyo", "2026-W52", "2026-12-20T15:00:00", "2026-12-27T15:00:00", 2),
        ("--week 2026-W43 --timezone Europe/Berlin", "2026-W43", "2026-10-18T22:00:00", "2026-10-25T23:00:00", 0),
        ("--week 2026-W53", "2026-W53", "2026-12-28T00:00:00", "2027-01-04T00:00:00", 0),
        ("--since 2026-12-20", None, "2026-12-20T00:00:00", "2026-12-20T21:00:10", 2),
        ("--until 2026-12-20T22:00+01:00", None, "2026-12-16T00:00:00", "2026-12-20T21:00:00", 2),
    ],
)
def test_the_period(lake, options, week, since, until, requests):
    result = invoke(report, "--lake", lake.root, "--format", "json", *options.split())
    data = json.loads(result.stdout)
    assert (data["schema_version"], data["week"], data["since"], data["until"]) == (
        2,
        week,
        f"{since}+00:00",
        f"{until}+00:00",
    )
    assert data["current"]["traffic"]["requests"] == requests
    assert ("This period has no data" in result.stderr) == (requests == 0)


def test_html_goes_into_the_lake_and_its_path_is_printed(lake):
    path = lake.root / "reports" / "2026-W51.html"
    assert invoke(report, "--lake", lake.root).stdout == f"{path}\n"
    assert "Met the 99% objective, with no incident: 100% of requests" in path.read_text(encoding="utf-8")


def test_the_outputs_suffix_chooses_the_format(lake, tmp_path):
    invoke(report, "--lake", lake.root, "--output", tmp_path / "week.md")
    assert (tmp_path / "week.md").read_text(encoding="utf-8").startswith("# LLM serving reliability, 2026-W51\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--week 52", "'52' is not an ISO week. Write it like 2026-W52."),
        ("--week 2025-W53", "2025 has no week 53."),
        ("--week 2026-W51 --since 2026-12-14", "Give either --week, or --since and --until."),
        ("--since yesterday", "'yesterday' is not a date or time."),
        ("--since 2026-12-15 --until 2026-12-14", "Give an earlier --since or a later --until."),
        ("--timezone Mars", "'Mars' is not an IANA time zone."),
        ("--format json --output .", "Cannot write the report to .: Is a directory."),
    ],
)
def test_mistakes_get_one_line(lake, options, message):
    with pytest.raises(LlmortemError, match=message):
        invoke(report, "--lake", lake.root, *options.split())


def test_a_file_without_times_does_not_choose_the_week(tmp_path):
    sources = [
        {"first_at": at(), "last_at": at(days=1), "clock_basis": "written"},
        {"first_at": at(days=30), "last_at": at(days=30), "clock_basis": "file_date"},
    ]
    result = invoke(report, "--lake", make_lake(tmp_path, sources=sources).root, "--format", "json")
    assert json.loads(result.stdout)["week"] == "2026-W51"


def test_an_empty_lake_is_an_error(tmp_path):
    with pytest.raises(LlmortemError, match="has no data to report on"):
        invoke(report, "--lake", make_lake(tmp_path).root)
