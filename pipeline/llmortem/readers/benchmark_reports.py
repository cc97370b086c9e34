"""The statistics in the reports of `vllm bench serve` and SGLang's counterpart, GuideLLM, inference-perf and AIPerf."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from llmortem.measures.benchmarks import BenchmarkStage, Statistic
from llmortem.readers.traces.apis import Json

SUMMARY_ONLY = "A benchmark summary, which holds no requests. `llmortem compare` reads two of them."
_QUANTILES = {
    "latency_mean_s": {"p50": "latency_p50_s", "p95": "latency_p95_s", "p99": "latency_p99_s"},
    "ttft_mean_s": {"p95": "ttft_p95_s", "p99": "ttft_p99_s"},
}
_AIPERF_UNITS_S = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3}
# The 10th and 90th percentiles of a normal distribution lie this many deviations apart.
_DECILES_APART = 2.56


def stages_in(report: Json) -> list[BenchmarkStage]:
    """Empty if it is no benchmark's report."""
    return next((list(read(report)) for matches, read in _TOOLS if matches(report)), [])


def is_report(value: Json) -> bool:
    return any(matches(value) for matches, _ in _TOOLS)


def aiperf_unit(metric: Json) -> float:
    return _AIPERF_UNITS_S.get(str(metric.get("unit")), 1)


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) and value >= 0 else None


def _load(rate: Any, clients: Any) -> str:
    parts = [f"{rate:.3g} requests/s"] if _number(rate) else []
    parts += [f"{clients:g} client{'s' * (clients != 1)}"] if _number(clients) else []
    return " and ".join(parts) or "no limit"


def _figures(output_rate: Any, **by_mean: tuple[Json | None, float]) -> dict[str, Statistic]:
    """Each keyword is a measure, with the tool's statistics of it and their unit."""
    figures = {"output_tokens_per_s": Statistic(rate)} if (rate := _number(output_rate)) else {}
    for name, (given, unit) in by_mean.items():
        given = (given or {}) | (given or {}).get("percentiles", {})
        known = {key: number * unit for key, value in given.items() if (number := _number(value)) is not None}
        if not (mean := known.get("mean") or known.get("avg")):
            continue
        deviation = known.get("std", known.get("std_dev"))
        if deviation is None and {"p10", "p90"} <= known.keys():
            deviation = (known["p90"] - known["p10"]) / _DECILES_APART
        figures[name] = Statistic(mean, deviation)
        known.setdefault("p50", known.get("median", 0))
        quantiles = _QUANTILES.get(name, {})
        figures |= {quantiles[key]: Statistic(known[key], deviation) for key in quantiles if known.get(key)}
    return figures


def _bench_serve(report: Json) -> Iterator[BenchmarkStage]:
    def timing(*names: str) -> tuple[Json, float]:
        keys = ("mean", "median", "std", "p95", "p99")
        return {key: value for name in names for key in keys if (value := report.get(f"{key}_{name}_ms"))}, 1e-3

    def length(total: str) -> tuple[Json, float]:
        return {"mean": report.get(total), "std": 0}, 1 / max(answered, 1)

    answered = int(report["completed"])
    figures = _figures(
        report.get("output_throughput"),
        latency_mean_s=timing("e2el", "e2e_latency"),
        ttft_mean_s=timing("ttft"),
        time_per_token_s=timing("tpot"),
        prompt_tokens=length("total_input_tokens"),
        answer_tokens=length("total_output_tokens"),
    )
    if "latency_mean_s" not in figures and {"ttft_mean_s", "time_per_token_s", "answer_tokens"} <= figures.keys():
        # The whole time is reported only on request.
        first, token, tokens = (figures[name] for name in ("ttft_mean_s", "time_per_token_s", "answer_tokens"))
        figures["latency_mean_s"] = Statistic(first.value + token.value * (tokens.value - 1), first.deviation)
    failed = int(report.get("num_prompts") or answered) - answered
    load = _load(report.get("request_rate"), report.get("max_concurrency"))
    yield BenchmarkStage(load, answered, failed, figures, report.get("model_id"))


def _guidellm(report: Json) -> Iterator[BenchmarkStage]:
    for benchmark in report["benchmarks"]:
        metrics = {name: value.get("successful") for name, value in benchmark["metrics"].items() if value}
        totals = benchmark.get("request_totals") or benchmark["metrics"]["request_totals"]
        strategy = (benchmark.get("config") or benchmark["args"])["strategy"]
        figures = _figures(
            (metrics.get("output_tokens_per_second") or {}).get("mean"),
            latency_mean_s=(metrics.get("request_latency"), 1),
            ttft_mean_s=(metrics.get("time_to_first_token_ms"), 1e-3),
            time_per_token_s=(metrics.get("inter_token_latency_ms"), 1e-3),
            prompt_tokens=(metrics.get("prompt_token_count"), 1),
            answer_tokens=(metrics.get("output_token_count"), 1),
        )
        clients = 1 if strategy["type_"] == "synchronous" else strategy.get("streams")
        yield BenchmarkStage(_load(strategy.get("rate"), clients), totals["successful"], totals["errored"], figures)


def _inference_perf(report: Json) -> Iterator[BenchmarkStage]:
    sent, answered = report["load_summary"], report["successes"]
    times = answered.get("latency") or {}
    figures = _figures(
        (answered.get("throughput") or {}).get("output_tokens_per_sec"),
        latency_mean_s=(times.get("request_latency"), 1),
        ttft_mean_s=(times.get("time_to_first_token"), 1),
        time_per_token_s=(times.get("time_per_output_token"), 1),
        prompt_tokens=(answered.get("prompt_len") or answered.get("prompt_tokens"), 1),
        answer_tokens=(answered.get("output_len"), 1),
    )
    # A stage with a number of clients has a stand-in rate. The report on all stages together has no load.
    clients = sent.get("concurrency")
    load = _load(None if clients else sent["requested_rate"], clients) if "requested_rate" in sent else None
    yield BenchmarkStage(load, answered["count"], report["failures"]["count"], figures)


def _aiperf(report: Json) -> Iterator[BenchmarkStage]:
    def metric(name: str) -> tuple[Json, float]:
        return report.get(name) or {}, aiperf_unit(report.get(name) or {})

    figures = _figures(
        metric("output_token_throughput")[0].get("avg"),
        latency_mean_s=metric("request_latency"),
        ttft_mean_s=metric("time_to_first_token"),
        time_per_token_s=metric("inter_token_latency"),
        prompt_tokens=metric("input_sequence_length"),
        answer_tokens=metric("output_sequence_length"),
    )
    settings = report.get("input_config")
    load = _load(_last_setting(settings, "request_rate", "rate"), _last_setting(settings, "concurrency"))
    answered, failed = (int(metric(name)[0].get("avg") or 0) for name in ("request_count", "error_request_count"))
    yield BenchmarkStage(load, answered, failed, figures)


def _last_setting(settings: Any, *names: str) -> float | None:
    """Releases nest the load differently, and the measured phase comes after the warm-up."""
    if isinstance(settings, dict) and (found := next(filter(None, (_number(settings.get(n)) for n in names)), None)):
        return found
    inner = list(settings.values()) if isinstance(settings, dict) else settings if isinstance(settings, list) else []
    return next(filter(None, (_last_setting(item, *names) for item in reversed(inner))), None)


def _has_guidellm_metrics(value: Json) -> bool:
    benchmarks = value.get("benchmarks")
    return isinstance(benchmarks, list) and any(isinstance(one, dict) and "metrics" in one for one in benchmarks)


_TOOLS: tuple[tuple[Callable[[Json], bool], Callable[[Json], Iterator[BenchmarkStage]]], ...] = (
    (lambda value: "mean_ttft_ms" in value and "completed" in value, _bench_serve),
    (_has_guidellm_metrics, _guidellm),
    (lambda value: "load_summary" in value and isinstance(value.get("successes"), dict), _inference_perf),
    # GenAI-Perf, which came before AIPerf, writes the same keys.
    (lambda value: isinstance(value.get("request_throughput"), dict) and "request_latency" in value, _aiperf),
)
