"""Answers of Prometheus's `query` and `query_range` endpoints, and OTLP metrics."""

from pathlib import PurePosixPath
from typing import Any

import polars as pl

from llmortem.readers.base import Parsed, valid_text
from llmortem.readers.metrics.series import MetricSeries, add_samples, make_series
from llmortem.readers.times import epoch_instant
from llmortem.readers.traces.otlp import attributes
from llmortem.text.redact import without_secrets

# A collector marks the points of a failed scrape with this flag.
_NO_RECORDED_VALUE = 1
Points = list[tuple[Any, Any]]


def read_query_result(answer: dict[str, Any], line: int, path: str) -> Parsed:
    parsed = Parsed(format="prometheus query")
    if answer.get("warnings"):
        warnings = pl.Series([valid_text(f"Prometheus warned: {text}") for text in answer["warnings"]])
        parsed.notes += without_secrets(warnings).to_list()
    if answer.get("status") == "error":
        parsed.rejects.append(
            (line, valid_text(f"Prometheus answered with an error: {str(answer.get('error'))[:200]}"))
        )
        return parsed
    data = answer.get("data", answer)
    found: list[tuple[MetricSeries, Points]] = []
    for result in data["result"] if data["resultType"] in ("matrix", "vector") else []:
        labels = {str(key): str(value) for key, value in result["metric"].items()}
        if "__name__" not in labels:
            parsed.notes.append("A query dropped the metric's name, so its series are named after the file.")
        if "histograms" in result or "histogram" in result:
            parsed.notes.append("Native histograms are not read. Export the classic `_bucket` series.")
        name = labels.pop("__name__", PurePosixPath(path).name.split(".")[0])
        series = make_series(name, labels, is_title="__name__" not in result["metric"])
        found.append((series, result.get("values") or ([result["value"]] if "value" in result else [])))
    _add_points(parsed, found, line)
    return parsed


def read_otlp_metrics(export: dict[str, Any], line: int) -> Parsed:
    parsed = Parsed(format="otlp metrics")
    found: list[tuple[MetricSeries, Points]] = []
    for resource in export["resourceMetrics"]:
        about = attributes(resource.get("resource") or {})
        shared = {"pod": about.get("k8s.pod.name"), "instance": about.get("service.instance.id")}
        for metric in (metric for scope in resource.get("scopeMetrics", []) for metric in scope.get("metrics", [])):
            body: dict[str, Any] = next((metric[key] for key in ("gauge", "sum", "histogram") if key in metric), {})
            if not body:
                parsed.notes.append("Exponential histograms and summaries are not read.")
            for point in body.get("dataPoints", []):
                labels = {key: str(value) for key, value in (shared | attributes(point)).items() if value is not None}
                for suffix, extra, value in _otlp_values(point):
                    found.append(
                        (make_series(metric["name"] + suffix, labels | extra), [(point["timeUnixNano"], value)])
                    )
    _add_points(parsed, found, line)
    return parsed


def _otlp_values(point: dict[str, Any]) -> list[tuple[str, dict[str, str], Any]]:
    if int(point.get("flags", 0)) & _NO_RECORDED_VALUE:
        return []
    if "count" not in point:
        return [("", {}, point.get("asDouble", point.get("asInt", 0)))]
    values: list[tuple[str, dict[str, str], Any]] = [("_count", {}, point["count"]), ("_sum", {}, point.get("sum", 0))]
    total = 0
    for bound, count in zip([*point.get("explicitBounds", []), "+Inf"], point.get("bucketCounts", []), strict=False):
        total += int(count)
        values.append(("_bucket", {"le": str(bound)}, total))
    return values


def _add_points(parsed: Parsed, found: list[tuple[MetricSeries, Points]], line: int) -> None:
    samples = pl.DataFrame(
        {
            "series": [index for index, (_, points) in enumerate(found) for _ in points],
            "time": [float(point[0]) for _, points in found for point in points],
            "value": [float(point[1]) for _, points in found for point in points],
        },
        schema={"series": pl.UInt32, "time": pl.Float64, "value": pl.Float64},
    ).with_columns(line=pl.lit(line, pl.Int64), written_at=epoch_instant(pl.col("time")), clock=pl.lit("utc"))
    if untimed := samples["written_at"].null_count():
        parsed.rejects.append((line, f"{untimed} samples have no plausible Unix time"))
    add_samples(parsed, samples.drop_nulls("written_at"), [series for series, _ in found])
