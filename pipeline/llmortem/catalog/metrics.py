"""One meaning for the many spellings of a metric, from metrics.toml."""

import hashlib
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

RUNNING, WAITING, KV_USAGE = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"

_ENGINE_PREFIX = re.compile(r"^(?:ray_)?(vllm|sglang|trtllm)[:_.]")
_HISTOGRAM_SUFFIXES = ("_bucket", "_sum", "_count")


@dataclass(frozen=True, kw_only=True)
class Metric:
    name: str
    kind: Literal["gauge", "counter", "histogram"]
    old_names: tuple[str, ...] = ()
    """What earlier vLLM releases called it."""
    other_engines: tuple[str, ...] = ()
    """What SGLang and TensorRT-LLM call it, without their prefix."""
    titles: tuple[str, ...] = ()
    """Column titles and panel names that mean it, in lower case with underscores."""
    exporters: tuple[str, ...] = ()
    """For a metric of the machine: its full names in DCGM, `nvidia-smi` or cAdvisor."""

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
        self.entries = [Metric(name=name, **keys) for name, keys in tomllib.loads(text).items()]
        self._vllm: dict[str, MetricMeaning] = {}
        self._other_engines: dict[str, MetricMeaning] = {}
        self._titles: dict[str, MetricMeaning] = {}
        self._exporters = {
            name.lower(): MetricMeaning(metric.name) for metric in self.entries for name in metric.exporters
        }
        self.of_machine = {metric.name for metric in self.entries if metric.exporters}
        """The meanings that describe a GPU or a container, and do not show that an engine is there."""
        for metric in self.entries:
            current = _index(metric, metric.name)
            old = _index(metric, *metric.old_names, is_old_name=True)
            self._vllm |= current | old
            self._other_engines |= _index(metric, *metric.other_engines)
            self._titles |= old | _index(metric, *metric.titles) | (current if metric.kind == "counter" else {})

    def meaning_of(
        self, name: str, labels: Mapping[str, str] | None = None, *, is_title: bool = False
    ) -> MetricMeaning:
        """Without an engine's prefix, a name means something only as the title of a column that a person made."""
        # Tensor- and pipeline-parallel ranks all describe the same requests.
        if labels and any(labels.get(rank, "0") != "0" for rank in ("tp_rank", "pp_rank")):
            return MetricMeaning(None)
        name = name.strip().lower()
        if name in self._exporters:
            return self._exporters[name]
        prefix = _ENGINE_PREFIX.match(name)
        bare = re.sub(r"[\s.-]+", "_", name[prefix.end() :] if prefix else name)
        if not prefix:
            return self._titles.get(bare, MetricMeaning(None)) if is_title else MetricMeaning(None)
        if prefix[1] != "vllm" and bare in self._other_engines:
            return self._other_engines[bare]
        return self._vllm.get(bare, MetricMeaning(bare))


def _index(metric: Metric, *names: str, is_old_name: bool = False) -> dict[str, MetricMeaning]:
    return {
        written: MetricMeaning(meaning, is_old_name) for name in names for written, meaning in metric.spellings(name)
    }


METRICS = Metrics(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
meaning_of = METRICS.meaning_of
