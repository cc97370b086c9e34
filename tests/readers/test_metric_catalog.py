"""A metric is one entry of the catalogue, and takes its meaning when a day is correlated."""

import re
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from llmortem.catalog import metrics
from llmortem.catalog.metrics import KV_USAGE, METRICS, RUNNING, WAITING, Metrics
from llmortem.correlate import series, stage
from llmortem.lake.engine import SQL_FOLDER
from tests.lakes import analyse
from tests.readers.samples import CREATED

TEXT = Path(metrics.__file__).with_suffix(".toml").read_text()


@pytest.mark.parametrize("metric", METRICS.entries, ids=lambda metric: metric.name)
def test_no_spelling_belongs_to_two_entries(metric):
    spellings = [("vllm:", metric.name), *(("vllm:", name) for name in metric.old_names)]
    spellings += [("sglang:", name) for name in metric.other_engines]
    for prefix, name in spellings:
        for written, meaning in metric.spellings(name):
            assert METRICS.meaning_of(prefix + written, is_title=True).name == meaning


@pytest.mark.parametrize(
    ("meaning", "titles"),
    [
        (RUNNING, ["running", "Running Requests", "numRunningReqs", "n_running", "vllm_running"]),
        (WAITING, ["waiting", "queue_depth", "num_queue_reqs", "Pending requests", "queued"]),
        (KV_USAGE, ["kv_cache_pct", "KV cache %", "kv_usage", "kvCacheUtil", "gpu_cache_usage", "cache_utilization"]),
        ("avg_generation_throughput_toks_per_s", ["gen_throughput", "Generation tokens/s", "gen_tps"]),
        (None, ["cpu_cache_usage", "kv_cache_tokens", "cache_pct", "running_time", "kv_hit_ratio", "token_usage"]),
    ],
)
def test_columns_are_known_by_the_titles_that_people_give_them(meaning, titles):
    assert {title: METRICS.meaning_of(title, is_title=True).name for title in titles} == dict.fromkeys(titles, meaning)


def test_each_metric_of_the_newest_engines_is_used_or_has_a_reason_why_not():
    exported = Path(__file__).with_name("engine_metrics.txt").read_text().splitlines()[1:]
    groups = tomllib.loads(Path(metrics.__file__).with_name("unused_metrics.toml").read_text())["unused"]
    globs = [f"{engine}:{glob}" for group in groups for engine in ("vllm", "sglang") for glob in group.get(engine, [])]
    used = {
        name
        for name in exported
        if any(METRICS.meaning_of(name + suffix).name in METRICS.by_meaning for suffix in ("", "_sum"))
    }
    unused = {name for name in exported if any(fnmatchcase(name, glob) for glob in globs)}
    assert (set(exported) - used - unused, used & unused) == (set(), set())
    assert [glob for glob in globs if not any(fnmatchcase(name, glob) for name in exported)] == []


def test_each_used_metric_is_read_somewhere():
    package = Path(metrics.__file__).parents[1]
    readers = [
        *(SQL_FOLDER / "models").glob("*.sql"),
        *package.glob("detect/*.py"),
        *package.glob("readers/metrics/*.py"),
    ]
    text = "".join(path.read_text() for path in readers)
    # The models take the transfer times of all connectors by their common ending.
    names = [re.sub(r"^\w+(?=_xfer_time)", "", metric.name) for metric in METRICS.entries]
    assert [name for name in names if name not in text] == []


def test_a_new_entry_gives_meaning_to_samples_that_were_read_before(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/m.prom").write_text(f"sglang:num_running_reqs 2 {CREATED}000\nsglang:backlog 7 {CREATED}000\n")
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select running, waiting from engine_stats") == [(2, None)]
    newer = Metrics(TEXT.replace('"num_queue_reqs"', '"num_queue_reqs", "backlog"'))
    for module in (series, stage):
        monkeypatch.setattr(module, "METRICS", newer)
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select running, waiting from engine_stats") == [(2, 7)]
