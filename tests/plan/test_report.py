"""The report's capacity section."""

import json

import pytest

from llmortem.present.render.report import as_html, as_json, as_markdown
from tests.plan.lakes import lake_of, metrics
from tests.report.lakes import at, report_on


def hours_of(*weekly_factors):
    """One hour in each week up to the report's, with that many times the tokens."""
    rows = {}
    for week, factor in enumerate(weekly_factors, 1 - len(weekly_factors)):
        for row in (row for minutes in (0, 30) for row in metrics("chat-a", weeks=week, minutes=minutes)[0]):
            rows[row["started_at"]] = row | {"output_tokens": row["output_tokens"] * factor}
    return list(rows.values())


def report_of(folder, signals, cap=64):
    timeline = [{"server": "chat-a", "started_at": row["started_at"], "waiting": 0} for row in signals]
    sources = [{"server": "chat-a", "deployment": "chat"}]
    return report_on(lake_of(folder, cap=cap, signals=signals, timeline=timeline, sources=sources))


@pytest.mark.parametrize(("factors", "is_rising"), [((0.7, 0.8, 0.9, 1), True), ((1.1, 0.8, 1.2, 1), False)], ids=str)
def test_headroom_is_used_up_in_the_week_that_a_steady_trend_gives(tmp_path, factors, is_rising):
    report = report_of(tmp_path, hours_of(*factors), cap=16)
    (load,) = report.loads
    most = load.outlook.headroom.traffic.value
    assert load.used_up_in == (f"{at(weeks=(most - 1) / 0.1):%G-W%V}" if is_rising else None)
    assert f"| {most:.1f}× (" in as_markdown(report)
    assert json.loads(as_json(report))["loads"][0]["outlook"]["headroom"]["traffic"]["value"] == most


def test_the_chart_has_the_observed_hours_and_a_curve_through_them(tmp_path):
    report = report_of(tmp_path, hours_of(1))
    outlook = report.loads[0].outlook
    below = max((speed for speed in outlook.predicted if speed.load < outlook.observed[0].load), key=lambda s: s.load)
    assert below.token_time_s < outlook.observed[0].token_time_s < outlook.predicted[-1].token_time_s
    assert "Peak load on a replica, tokens/s" in as_html(report)


def test_without_a_model_the_busiest_hour_is_still_given(tmp_path):
    signals = [
        {name: row[name] for name in ("server", "deployment", "started_at", "output_tokens")} for row in hours_of(1)
    ]
    report = report_of(tmp_path, signals)
    assert (report.loads[0].outlook, report.loads[0].busiest_at) == (None, at())
    assert "| Mon 14 Dec 00:00" in as_markdown(report).partition("## Capacity")[2]
