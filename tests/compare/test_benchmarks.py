"""Two benchmark runs, as each tool saves them. The second answers in 70% of the time."""

import gzip
import json
import random
from contextlib import ExitStack

import pytest

from llmortem.cli.compare_folders import compare_folders
from llmortem.errors import LlmortemError
from llmortem.settings import Settings


def bench_serve(speed, rate=4):
    return {
        "date": "20261221-100000", "model_id": "m", "num_prompts": 400, "completed": 400, "request_rate": rate,
        "total_input_tokens": 40_000, "total_output_tokens": 40_400, "mean_ttft_ms": 100 * speed,
        "mean_tpot_ms": 19 * speed,
    }  # fmt: skip


def guidellm(speed):
    metrics = {
        "request_totals": {"successful": 400, "errored": 0},
        "request_latency": {"successful": {"mean": 2 * speed, "std_dev": 0.2, "percentiles": {"p95": 3 * speed}}},
    }
    return {
        "benchmarks": [{"config": {"strategy": {"type_": "constant", "rate": 4}}, "metrics": metrics, "requests": {}}]
    }


def inference_perf(speed):
    latency = {"request_latency": {"mean": 2 * speed, "p10": 1, "p90": 3}, "time_to_first_token": None}
    answered = {"count": 400, "latency": latency}
    return {"load_summary": {"requested_rate": 4}, "successes": answered, "failures": {"count": 0}}


def aiperf(speed):
    return {
        "request_throughput": {"unit": "requests/sec", "avg": 4}, "request_count": {"unit": "requests", "avg": 400},
        "request_latency": {"unit": "ms", "avg": 2000 * speed, "std": 300},
        "input_config": {"phases": [{"concurrency": 1}, {"concurrency": 8}]},
    }  # fmt: skip


def each_request(record):
    def lines(speed):
        chance = random.Random(0)
        return [record(5000 + n / 2, 0.1 * speed, 2 * speed * chance.uniform(0.9, 1.1)) for n in range(200)]

    return lines


@each_request
def monotonic(start, first, whole):
    moments = {
        "start_monotonic_ns": start,
        "first_content_monotonic_ns": start + first,
        "end_monotonic_ns": start + whole,
    }
    return {name: round(at * 1e9) for name, at in moments.items()} | {"success": True}


@each_request
def without_a_clock(_, first, whole):
    return {"TTFT (ms)": first * 1000, "e2eLatencyMs": whole * 1000, "input_len": 90, "num_output_tokens": 100}


@each_request
def aiperf_lines(start, first, whole):
    about = {"request_start_ns": round((1.79e9 + start) * 1e9), "request_end_ns": round((1.79e9 + start + whole) * 1e9)}
    return {"metadata": about, "metrics": {"time_to_first_token": {"value": first * 1000, "unit": "ms"}}, "error": None}


@each_request
def inference_perf_lines(start, first, whole):
    info = {
        "request_metrics": {"text": {"input_tokens": 9}},
        "response_metrics": {"output_token_times": [start + first]},
    }
    return {"start_time": start, "end_time": start + whole, "info": info, "error": None}


def save(path, content):
    records = content if isinstance(content, list) else [content]
    if path.suffix == ".csv":
        text = "\n".join(",".join(map(str, row)) for row in [records[0], *(record.values() for record in records)])
    else:
        text = "\n".join(map(json.dumps, records))
    path.write_bytes(gzip.compress(text.encode("utf-16")) if path.suffix == ".gz" else text.encode())
    return str(path)


def compared(*paths):
    with ExitStack() as scratch:
        (result,) = compare_folders(*paths, Settings(), None, 0.1, scratch)
        return result


@pytest.mark.parametrize(
    ("tool", "suffix"),
    [
        (bench_serve, "json.gz"), (guidellm, "json"), (inference_perf, "json"), (aiperf, "json"), (monotonic, "jsonl"),
        (monotonic, "csv"), (without_a_clock, "csv"), (aiperf_lines, "jsonl"), (inference_perf_lines, "jsonl"),
    ],
)  # fmt: skip
def test_the_faster_run_is_better(tool, suffix, tmp_path):
    result = compared(save(tmp_path / f"a.{suffix}", tool(1)), save(tmp_path / f"b.{suffix}", tool(0.7)))
    latency = result.figures["latency_mean_s"]
    assert result.verdict == "better", result.summary
    assert (latency.before, latency.after) == pytest.approx((2, 1.4), rel=0.03)


def test_only_the_loads_that_both_sweeps_have_are_compared(tmp_path):
    before, after = [bench_serve(1, 2), bench_serve(9, 16)], [bench_serve(0.5, 1), bench_serve(1, 2)]
    result = compared(save(tmp_path / "a.json", before), save(tmp_path / "b.json", after))
    assert (result.verdict, result.method) == ("no_change", "Both runs were sent the same load: 2 requests/s.")


def test_a_run_that_is_faster_under_less_load_proves_nothing(tmp_path):
    before, after = bench_serve(1, 8) | {"output_throughput": 800}, bench_serve(0.7, 2) | {"output_throughput": 200}
    assert compared(save(tmp_path / "a.json", before), save(tmp_path / "b.json", after)).verdict == "inconclusive"


def test_a_run_that_is_faster_because_requests_failed_is_worse(tmp_path):
    after = bench_serve(0.7) | {"completed": 300, "total_output_tokens": 30_300, "total_input_tokens": 30_000}
    assert compared(save(tmp_path / "a.json", bench_serve(1)), save(tmp_path / "b.json", after)).verdict == "worse"


def test_a_report_with_a_field_missing_is_named(tmp_path):
    broken = inference_perf(1) | {"failures": {}}
    with pytest.raises(LlmortemError, match=r"b\.json is a benchmark's report with a missing or odd field: 'count'"):
        compared(save(tmp_path / "a.json", inference_perf(1)), save(tmp_path / "b.json", broken))
