"""One meaning for the many spellings of a metric, from metrics.toml."""

import hashlib
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from llmortem.catalog.files import CatalogEntry

RUNNING, WAITING, KV_USAGE = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
VLLM_PREFIXES = ("vllm:", "vllm_", "ray_vllm:", "ray_vllm_", "kserve_vllm:", "kserve_vllm_")
"""Collectors write `_` for `:`. Ray Serve and OpenShift AI put their own word in front."""
OTHER_PREFIXES = ("sglang:", "sglang_", "trtllm_")

ENGINE_CONTAINER = "vllm|sglang|trt-?llm|^(?:modelserver|main|kserve-container|ray-(?:worker|head))$"
SIDECAR = "proxy|sidecar|router|agent|exporter|collector|envoy|istio|linkerd|fluent|recorder|init|^POD$"
"""Patterns for the names of a pod's containers. One that fits both is a sidecar."""
POD_SUFFIX = r"-(?:[a-z0-9]{6,10}-[a-z0-9]{5}|[0-9]+)"
"""What a Deployment or a StatefulSet adds to its name for each pod."""

_ENGINE_PREFIX = re.compile(r"^(?:ray_|kserve_)?(vllm|sglang|trtllm)([:_.])")
_TOTALS = ("_sum", "_count")
_HISTOGRAM_SUFFIXES = ("_bucket", *_TOTALS)


class Metric(CatalogEntry, frozen=True, kw_only=True):
    name: str
    kind: Literal["gauge", "counter", "histogram"]
    old_names: tuple[str, ...] = ()
    """What earlier vLLM releases called it."""
    other_engines: tuple[str, ...] = ()
    """What SGLang and TensorRT-LLM call it, without their prefix."""
    title: str = ""
    """A pattern for the column titles and panel names that mean it, once their words are joined by underscores.

    A histogram's are followed by `_sum` or `_count`.
    """
    exporters: tuple[str, ...] = ()
    """For a metric that is not the engine's own: its full names."""
    split_by: tuple[str, ...] = ()
    """The labels, besides the engine's and the model's, whose series are parts of one figure."""

    def spellings(self, name: str) -> Iterator[tuple[str, str]]:
        """Each way to write a series of this metric under `name`, with the meaning that it has."""
        if self.kind == "histogram":
            yield from ((name + suffix, self.name + suffix) for suffix in _HISTOGRAM_SUFFIXES)
            return
        yield name, self.name
        if self.kind == "counter":
            yield name.removesuffix("_total"), self.name


class MetricMeaning(NamedTuple):
    name: str | None
    """The current vLLM name without its prefix."""
    is_old_name: bool = False


class Metrics:
    """The entries of one metrics file, indexed by spelling."""

    def __init__(self, text: str) -> None:
        self.digest = hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
        self.entries = [msgspec.convert(keys | {"name": name}, Metric) for name, keys in tomllib.loads(text).items()]
        self.by_meaning = {meaning: metric for metric in self.entries for _, meaning in metric.spellings(metric.name)}
        self.of_machine = {metric.name for metric in self.entries if metric.exporters}
        """The meanings that describe a GPU, a container or a web server, and do not show that an engine is there."""
        self._vllm: dict[str, MetricMeaning] = {}
        self._other_engines: dict[str, MetricMeaning] = {}
        self._exporters = {
            name.lower(): MetricMeaning(metric.name) for metric in self.entries for name in metric.exporters
        }
        self._titles = [
            (f"(?x)(?:{metric.title}){suffix}", metric.name + suffix)
            for metric in self.entries
            if metric.title
            for suffix in (_TOTALS if metric.kind == "histogram" else ("",))
        ]
        for metric in self.entries:
            self._vllm |= _index(metric, metric.name) | _index(metric, *metric.old_names, is_old_name=True)
            self._other_engines |= _index(metric, *metric.other_engines)

    def meaning_of(
        self, name: str, labels: Mapping[str, str] | None = None, *, is_title: bool = False
    ) -> MetricMeaning:
        """Without an engine's prefix, a name means something only as the title of a column that a person made."""
        written, name = name, name.strip().lower()
        if name in self._exporters:
            return self._exporters[name]
        prefix = _ENGINE_PREFIX.match(name)
        if not prefix:
            return self._of_title(written) if is_title else MetricMeaning(None)
        bare = re.sub(r"[\s.-]+", "_", name[prefix.end() :])
        known = (self._other_engines.get(bare) if prefix[1] != "vllm" else None) or self._vllm.get(bare)
        if known is None and is_title and prefix[2] != ":" and (titled := self._of_title(bare)).name:
            known = titled
        if labels and _repeats_another_series(labels, is_gauge=bool(known and self._is_gauge(known))):
            return MetricMeaning(None)
        return known or MetricMeaning(bare)

    def engine_names(self, prefix: str) -> list[str]:
        """The names under which an engine with this prefix exports the metrics that are used."""
        return [
            prefix + name + suffix
            for metric in self.entries
            if not metric.exporters
            for name in (metric.name, *metric.old_names, *(metric.other_engines if prefix in OTHER_PREFIXES else ()))
            for suffix in (_HISTOGRAM_SUFFIXES if metric.kind == "histogram" else ("",))
        ]

    def _is_gauge(self, meaning: MetricMeaning) -> bool:
        return self.by_meaning[str(meaning.name)].kind == "gauge"

    def _of_title(self, title: str) -> MetricMeaning:
        words = "_".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", title).lower()))
        known = self._vllm.get(words)
        if known and (known.is_old_name or is_counter(known.name)) and known.name not in self.of_machine:
            return known
        return MetricMeaning(next((name for pattern, name in self._titles if re.fullmatch(pattern, words)), None))


def is_counter(meaning: str | None) -> bool:
    return str(meaning).endswith(("_total", *_TOTALS))


def _repeats_another_series(labels: Mapping[str, str], *, is_gauge: bool) -> bool:
    """SGLang's tensor- and pipeline-parallel ranks all describe the same requests, unless each is a data-parallel rank.

    Its gauges give a total without a priority, beside each priority's part. Its counters give only the parts.
    """
    is_later_rank = labels.get("pp_rank", "0") != "0" or (labels.get("tp_rank", "0") != "0" and "dp_rank" not in labels)
    return is_later_rank or (is_gauge and bool(labels.get("priority")))


def _index(metric: Metric, *names: str, is_old_name: bool = False) -> dict[str, MetricMeaning]:
    return {
        written: MetricMeaning(meaning, is_old_name) for name in names for written, meaning in metric.spellings(name)
    }


METRICS = Metrics(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
meaning_of = METRICS.meaning_of
