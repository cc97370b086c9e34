"""Each check fails on the fault that it is for, and names that file alone."""

import json
import shutil

import polars as pl
import pytest

from llmortem.lake.store import Lake
from llmortem.lake.tables import ENGINE_STATS, EVIDENCE, FILES, INCIDENTS, METRIC_SAMPLES, REQUESTS, TIMELINE
from llmortem.quality import stage
from llmortem.quality.validator import Validator
from tests.lakes import analyse, query
from tests.telemetry import Log, exchange, save_scrapes, save_trace

FAULTS = {
    ("files", "unread_share", "torn.jsonl", 1 / 3),
    ("log_events", "time_order", "pasted.log", 6),
    ("metric_samples", "counter_range", "negative.txt", 2),
    ("metric_samples", "kv_usage_range", "percent.txt", 2),
    ("engine_stats", "count_range", "negative.txt", 2),
    ("requests", "unique_ids", "reused.jsonl", 1),
    ("requests", "time_order", "units.jsonl", 1),
    ("requests", "token_range", "units.jsonl", 1),
}
FAILED = "select table_name, check_name, parse_filename(path), observed from checks where not passed"


@pytest.fixture(scope="module")
def validator():
    validator = Validator()
    yield validator
    validator.close()


@pytest.fixture(scope="module")
def unchecked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quality")
    Log().launch().stats(10, 900).save(folder / "in/good/server.log")
    save_trace(folder / "in/good/trace.jsonl", [exchange(20), exchange(30, "!" * 50, "length")])
    save_scrapes(folder / "in/good/scrapes.txt", [10, 20], kv_cache_usage_perc=0.5, prompt_tokens_total=9)
    save_scrapes(folder / "in/a/percent.txt", [10, 20], kv_cache_usage_perc=55)
    save_scrapes(folder / "in/b/negative.txt", [10, 20], num_requests_running=-1, prompt_tokens_total=-5)
    save_trace(folder / "in/c/reused.jsonl", [exchange(at, id_="again") for at in (20, 90)])
    save_trace(folder / "in/c/units.jsonl", [exchange(40, usage={"prompt_tokens": -1}) | {"ttft_s": 250}])
    (folder / "in/c/torn.jsonl").write_text(
        json.dumps(exchange(50)) + '\n{"started_at": "20\n' + json.dumps(exchange(60)) + "\n"
    )
    (folder / "in/d").mkdir()
    (folder / "in/d/pasted.log").write_text(Log().stats(5600, 5900).text() + Log().stats(5000, 5300).text())
    analyse(folder / "lake", folder / "in")
    return folder / "lake"


@pytest.fixture
def lake(unchecked, tmp_path):
    with (lake := Lake(shutil.copytree(unchecked, tmp_path / "lake"))).writing():
        yield lake


def failures(lake, validator):
    stage.run_checks(lake, validator)
    return set(query(lake.root, FAILED))


def test_exactly_the_faulty_files_fail_and_the_others_share_a_row(lake, validator):
    assert failures(lake, validator) == FAULTS
    passed = "select path, observed from checks where passed and check_name = 'counter_range'"
    assert query(lake.root, passed) == [(None, 0)]


def test_a_sample_is_bounded_and_misses_no_fault(lake, validator, monkeypatch):
    sizes, validate = {}, validator.unexpected_rows

    def measuring(suite, expectations, columns):
        sizes[suite] = max(map(len, columns.values()))
        return validate(suite, expectations, columns)

    monkeypatch.setattr(stage, "SAMPLE_ROWS", 5)
    monkeypatch.setattr(validator, "unexpected_rows", measuring)
    assert failures(lake, validator) == FAULTS
    assert (sizes["requests"], sizes["engine_stats"], max(sizes.values())) == (5, 5, 5)


def test_faults_of_the_pipeline_itself_are_caught(lake, validator):
    def rewrite(table, change):
        (day,) = lake.days(table) if table.is_daily else ["all"]
        change(lake.read(table)).write_parquet(lake.published(table, day))

    for table in (FILES, REQUESTS, TIMELINE, EVIDENCE):
        rewrite(table, lambda rows: pl.concat([rows, rows.head(1)]))
    rewrite(METRIC_SAMPLES, lambda rows: rows.with_columns(name=pl.lit(None, pl.String)))
    rewrite(ENGINE_STATS, lambda rows: rows.with_columns(kv_usage_ratio=2.0))
    rewrite(INCIDENTS, lambda rows: rows.with_columns(ended_at=pl.col("started_at").dt.offset_by("-1m")))
    assert {failure[:2] for failure in failures(lake, validator)} - {fault[:2] for fault in FAULTS} == {
        *((name, "unique_keys") for name in ("files", "requests", "timeline", "evidence")),
        ("metric_samples", "required_values"),
        ("engine_stats", "kv_usage_range"),
        ("incidents", "time_order"),
        ("requests", "rows_add_up"),
    }
