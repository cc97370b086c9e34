"""The macros against Prometheus: promtool must accept the very values that the macros must give."""

import json
import re
import shutil
import subprocess
from datetime import UTC, datetime

import pytest

import llmortem
from llmortem.lake.engine import all_macros, macros_for
from tests.report.lakes import make_lake

SCRAPE_S = 14
SERIES = {
    ("steady_total", ""): "100 110 120 130 140 150 160 170 180",
    ("reset_total", ""): "100 130 160 5 25 45 2 10 30",
    ("young_total", ""): "_ _ 1 21 41 61 _ _ _",
    ("late_total", ""): "_ _ 14 34 54 _ _ _ _",
    ("gappy_total", ""): "_ 50 _ _ 80 _ 95 _ 140",
    ("lone_total", ""): "_ _ 7 _ _ _ _ _ _",
    ("wait_bucket", "0.5"): "0 2 5 9 10 0 1 1 3",
    ("wait_bucket", "2.0"): "0 6 12 20 26 2 6 9 15",
    ("wait_bucket", "10.0"): "0 7 15 27 35 2 7 12 18",
    ("wait_bucket", "+Inf"): "0 7 15 27 35 3 9 15 22",
}
# A metric or a quantile, with its value in the minutes that end at 60 s and 120 s.
RATES = {
    "steady_total": (5 / 7, 5 / 7),
    "reset_total": (55 / 42, 5 / 7),
    "young_total": (0.7785714285714285, None),
    "gappy_total": (5 / 7, 45 / 28),
    "lone_total": (None, None),
}
QUANTILES = {0.1: (0.175, 0.3586666666666667), 0.5: (1.20625, 1.4965753424657535), 0.95: (8.456585365853657, 10.0)}


@pytest.fixture(scope="module")
def connection(tmp_path_factory):
    samples = [
        {
            "server": "a", "sampled_at": datetime.fromtimestamp(index * SCRAPE_S, UTC), "name": f"vllm:{name}",
            "meaning": name, "labels": json.dumps({"le": le} if le else {}), "value": float(value),
        }
        for (name, le), values in SERIES.items()
        for index, value in enumerate(values.split())
        if value != "_"
    ]  # fmt: skip
    with llmortem.connect(make_lake(tmp_path_factory.mktemp("lake"), metric_samples=samples).root) as connection:
        yield connection


def by_minute(connection, query):
    found = dict(connection.execute(query).fetchall())
    return found.get(60), found.get(120)


@pytest.mark.parametrize("metric", RATES)
@pytest.mark.parametrize("prefix", ["", "vllm:"])
def test_counter_rate(connection, metric, prefix):
    query = f"select epoch(ended_at), per_s from counter_rate('{prefix}{metric}', '1 minute')"
    assert by_minute(connection, query) == pytest.approx(RATES[metric])


@pytest.mark.parametrize("q", QUANTILES)
def test_metric_quantile(connection, q):
    query = f"select epoch(ended_at), value from metric_quantile('wait', {q}, interval 1 minute)"
    assert by_minute(connection, query) == pytest.approx(QUANTILES[q])


def test_a_sample_on_an_edge_belongs_to_the_window_that_ends_there(connection):
    query = "select increase from counter_rate('reset_total', '56 seconds') order by ended_at limit 2"
    assert [increase for (increase,) in connection.execute(query).fetchall()] == pytest.approx([55 * 56 / 42, 40])


def test_a_late_series_reaches_back_half_a_scrape_at_most(connection):
    """It would reach zero 9.8 s before its first sample, and Prometheus 2 goes that far."""
    query = "select epoch(ended_at), increase from counter_rate('late_total', '1 minute')"
    assert by_minute(connection, query)[0] == pytest.approx(40 / 28 * (7 + 28 + 4))


def test_exact_increases_survive_resets(connection):
    assert connection.execute("select sum(increase) from counter_increases('reset_total')").fetchall() == [(135,)]


BUCKETS = {
    "interpolated": ({"1": 10, "2": 30, "+Inf": 40}, 0.5, 1.5),
    "in_the_last_bucket": ({"1": 10, "2": 30, "+Inf": 40}, 0.9, 2),
    "after_an_empty_bucket": ({"1": 10, "2": 10, "4": 20, "+Inf": 20}, 0.75, 3),
    "falling_counts": ({"1": 10, "2": 8, "4": 20, "+Inf": 20}, 0.75, 3),
    "one_bound_spelled_twice": ({"1": 4, "1.0": 6, "3": 20, "+Inf": 20}, 0.75, 2),
    "bounds_sorted_as_numbers": ({"10": 20, "2": 10, "+Inf": 20}, 0.75, 6),
    "negative_first_bound": ({"-1": 10, "1": 20, "+Inf": 20}, 0.25, -1),
}
UNDEFINED = [({"1": 0, "+Inf": 0}, 0.5, None), ({"1": 5, "2": 9}, 0.5, None), ({"+Inf": 9}, 0.5, None)]


@pytest.mark.parametrize(("buckets", "q", "expected"), [*BUCKETS.values(), *UNDEFINED])
def test_histogram_quantile(connection, buckets, q, expected):
    query = "select histogram_quantile($q, le, n) from (select unnest($le) as le, unnest($n) as n)"
    result = connection.execute(query, {"q": q, "le": list(buckets), "n": list(buckets.values())})
    assert result.fetchall() == [(expected,)]


def test_prometheus_gives_the_same_values(tmp_path):
    if not (promtool := shutil.which("promtool")):
        pytest.skip("promtool is not installed")
    version = subprocess.run([promtool, "--version"], capture_output=True, text=True, check=True)
    if not re.search(r"version 2\.4\d", version.stdout + version.stderr):
        pytest.skip("other releases treat a window's edges differently")

    def case(expression, at_s, value):
        samples = [] if value is None else [{"labels": "{}", "value": round(value * 1e6)}]
        return {"expr": f"round(sum({expression}) * 1e6)", "eval_time": f"{at_s}s", "exp_samples": samples}

    # Prometheus 2 would include the first sample, which is on the first window's start.
    series = [
        {"series": f'{name}{{le="{le}"}}' if le else name, "values": "_ " + values.partition(" ")[2]}
        for (name, le), values in SERIES.items()
    ]
    minutes = {f"rate({metric}[1m])": values for metric, values in RATES.items()}
    minutes |= {f"histogram_quantile({q}, rate(wait_bucket[1m]))": values for q, values in QUANTILES.items()}
    cases = [case(text, 60 * n, value) for text, values in minutes.items() for n, value in enumerate(values, 1)]
    for name, (buckets, q, expected) in BUCKETS.items():
        series += [{"series": f'{name}{{le="{le}"}}', "values": str(count)} for le, count in buckets.items()]
        cases.append(case(f"histogram_quantile({q}, {name})", 0, expected))
    tests = {"tests": [{"interval": f"{SCRAPE_S}s", "input_series": series, "promql_expr_test": cases}]}
    (tmp_path / "tests.yml").write_text(json.dumps(tests))
    result = subprocess.run([promtool, "test", "rules", tmp_path / "tests.yml"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_query_gets_the_macros_that_it_needs_and_no_others():
    def defined(script):
        return re.findall(r"create macro (\w+)", script)

    needed = defined(macros_for("from ERROR_BUDGET(a, b)"))
    assert needed[-1] == "error_budget"
    assert "_serving_runs" in needed
    assert "counter_rate" not in needed
    assert defined(macros_for(" ".join(defined(all_macros())))) == defined(all_macros())
