"""OTLP metrics, as the OpenTelemetry Collector's file exporter writes them."""

import json
from typing import Any

from llmortem.readers.base import Parsed
from llmortem.readers.metrics.answers import add_points
from llmortem.readers.metrics.series import MetricSeries, make_series
from llmortem.readers.traces.otlp import attributes

# A collector marks the points of a failed scrape with this flag.
_NO_RECORDED_VALUE = 1


def read_otlp_metrics(export: dict[str, Any], line: int) -> Parsed:
    parsed = Parsed(format="otlp metrics")
    series: list[MetricSeries] = []
    points: list[bytes] = []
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
                    series.append(make_series(metric["name"] + suffix, labels | extra))
                    points.append(json.dumps([float(point["timeUnixNano"]), float(value)]).encode())
    add_points(parsed, series, points, [line] * len(series))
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
