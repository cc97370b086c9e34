"""One start of a server, as the catalogue's entries see it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from packaging.version import Version

from llmortem.catalog.engines import DEFAULT_ENGINE, Feature, Flag, load_engine, release_of
from llmortem.catalog.hardware import Gpu, device_word, find_gpu

QUANTIZED_CACHE = r"(?i)fp8|fp4|int8|int4|quant"
PLACEHOLDER = re.compile(r"\{(?:(flag|bare|run|count|list|device|release)\.)?([a-z_][a-z0-9_]*)\}")
_TRAINERS_PATH = re.compile(
    r"(?i)^[/.~].*(?<![a-z])(?:checkpoint-\d|global_step|merged?|sft|dpo|grpo|fine.?tun\w*|q?lora|outputs?|export\w*)(?![a-z])"
)
_ALL_MEMORY = 0.98
_RELEASE_WORDS = {
    "change": "upgrade",
    "either": "upgrade (or go back to the previous release, if it began with this one)",
}


@dataclass(frozen=True)
class Run:
    """A row of `server_runs`. Everything is unknown for a server without a log."""

    row: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def args(self) -> dict[str, Any]:
        args: dict[str, Any] = json.loads(self.row.get("args") or "{}")
        return args

    @property
    def engine(self) -> str:
        return self.row.get("engine") or DEFAULT_ENGINE

    @property
    def version(self) -> Version | None:
        return release_of(self.row.get("version"))

    @property
    def worked_on(self) -> str | None:
        """An earlier release on which, as the report says, the same setup worked."""
        earlier = release_of(self.get("worked_on"))
        return self.get("worked_on") if earlier and (self.version is None or earlier < self.version) else None

    @property
    def is_regression(self) -> bool:
        """Whether the report says that the trouble began with an upgrade."""
        return bool(self.worked_on or self.get("is_regression"))

    @property
    def way_back(self) -> str:
        return f"go back to {self.worked_on or 'the previous release'}"

    @property
    def model_names(self) -> str:
        """Everything that names the model: its class, its path, its served name, and the family in a report."""
        names = ("architecture", "model", "served_model_name", "model_family")
        return " ".join(str(self.get(name)) for name in names if self.get(name))

    @cached_property
    def gpu(self) -> Gpu | None:
        """The platform and compute capability of the accelerator that `get("gpu")` names."""
        found = find_gpu(str(self.get("gpu") or ""))
        return found[1] if found else None

    @property
    def platform(self) -> str | None:
        return self.get("platform") or (self.gpu.platform if self.gpu else None)

    @property
    def has_quantized_cache(self) -> bool:
        return bool(re.search(QUANTIZED_CACHE, self.row.get("kv_cache_dtype") or ""))

    def get(self, name: str) -> Any:
        """A column of the row, else a launch argument."""
        return self.row[name] if self.row.get(name) is not None else self.args.get(name)

    def spelling(self, meaning: str) -> Flag | None:
        """The flag that has this meaning in the server's engine and version, if any does."""
        return load_engine(self.engine).flag(meaning, self.version)

    def value(self, meaning: str) -> Any:
        """A setting by its vLLM name, whatever this engine calls it."""
        flag = self.spelling(meaning)
        if meaning.startswith("no_") and any(self.get(on + meaning[3:]) is False for on in ("", "enable_")):
            return True
        if meaning == "is_own_checkpoint" and _TRAINERS_PATH.search(self.get("model") or ""):
            return True
        if meaning == "capability":
            return self.gpu and self.gpu.capability
        logged = self.get(flag.logged_as) if flag else None
        return self.get(meaning) if logged is None else logged

    def flag(self, meaning: str) -> str | None:
        """A flag as this server has it, such as `--max-num-seqs (now 4)`. None if the server has no such flag."""
        flag, value = self.spelling(meaning), self.value(meaning)
        if flag is None:
            return None
        # Without the model's name, no list of flags was seen.
        if value is None and flag.default is not None and self.version and self.get("model"):
            return f"{flag.flag} (now the default, {flag.default})"
        is_short = isinstance(value, str | int | float) and not isinstance(value, bool) and len(str(value)) < 80
        return f"{flag.flag} (now {value})" if is_short else flag.flag

    def _more_memory(self) -> str | None:
        share, flag = self.value("gpu_memory_utilization"), self.spelling("gpu_memory_utilization")
        if flag is None:
            return None
        if share is None and self.version and self.get("model") and self.platform != "cpu":
            share = flag.default or flag.is_all_by_default
        if isinstance(share, int | float) and share >= _ALL_MEMORY:
            return "stop whatever else uses the GPU (the engine already takes all that is free)"
        return f"raise {self.flag('gpu_memory_utilization')}"

    def assuming(self, engine: str | None) -> "Run":
        """This run, with that engine if its log names none."""
        return self if engine is None or self.row.get("engine") else Run({**self.row, "engine": engine})

    def features(self) -> list[str]:
        """The risky features that are on, typed or by default, each with the way to switch it off."""
        named = ((feature, self.fill(feature.name), self.fill(feature.switch_off)) for feature in self._features_on())
        known = [
            f"{name} ({'on by default; ' * bool(feature.on_since and not self.get(feature.setting))}{switch_off})"
            for feature, name, switch_off in named
            if switch_off
        ]
        return (
            [*known, f"the less common flags ({self.get('uncommon_flags')})"] if self.get("uncommon_flags") else known
        )

    def _switching_off(self) -> str | None:
        features = self.features()
        if len(features) > 1:
            return f"switch these off one at a time, most suspect first: {', then '.join(features)}"
        return f"switch off {features[0]}" if features else None

    def _features_on(self) -> list[Feature]:
        return [feature for feature in load_engine(self.engine).features if self._is_on(feature)]

    def _is_on(self, feature: Feature) -> bool:
        if self.platform in feature.never_on:
            return False
        value = self.get(feature.setting) if feature.on_since else self.value(feature.setting)
        if value is not None:
            return bool(value) and re.search(feature.pattern, str(value)) is not None
        # A report that names no release is most likely about a recent one.
        is_default = feature.on_since is not None and (
            Version(feature.on_since) <= self.version if self.version else bool(self.get("has_complaint"))
        )
        return is_default and not (feature.off_with and self.get(feature.off_with))

    def fill(self, text: str, parameters: Mapping[str, Any] | None = None) -> str | None:
        """The text with its placeholders filled in, or None if one of them has no value here.

        {flag.NAME}    the flag with its present value    {run.NAME}     a setting's value
        {bare.NAME}    the flag alone                     {count.NAME}   the same, with thousands marked
        {NAME}         one of the finding's parameters    {list.features}  see `features`
        {device.NAME}  this platform's tool or variable   {release.change}  "upgrade", or where to go back to
        {list.switching_off}  "switch off" and those features

        A sentence about a variable that only vLLM has is left out for the other engines.
        """
        own_names = load_engine(self.engine).variables
        text = re.sub(r"VLLM_\w+", lambda name: own_names.get(name[0], name[0]), text)
        if self.engine != DEFAULT_ENGINE:
            text = " ".join(sentence for sentence in re.split(r"(?<=\.) ", text) if "VLLM_" not in sentence)
        values = {found[0]: self._placed(found[1], found[2], parameters or {}) for found in PLACEHOLDER.finditer(text)}
        if any(value in (None, "") for value in values.values()):
            return None
        filled = PLACEHOLDER.sub(lambda found: str(values[found[0]]), text)
        return re.sub(r"(?:^|(?<=\. ))(?:upgrade|go back|switch)\b", lambda words: words[0].capitalize(), filled)

    def _placed(self, kind: str | None, name: str, parameters: Mapping[str, Any]) -> Any:
        match kind:
            case "flag":
                return self.flag(name)
            case "bare":
                return flag.flag if (flag := self.spelling(name)) else None
            case "list" if name == "switching_off":
                return self._switching_off()
            case "list":
                return ", then ".join(self.features())
            case "device":
                return device_word(self.platform or parameters.get("platform"), name)
            case "release":
                return self.way_back if self.is_regression else _RELEASE_WORDS.get(name)
            case "run" if name == "engine":
                return self.engine
            case "run" if name == "tracker":
                return load_engine(self.engine).tracker
            case "run" if name == "more_memory":
                return self._more_memory()
            case "run":
                return self.value(name)
            case "count":
                return f"{value:,}" if isinstance(value := self.value(name), int) else None
        return parameters.get(name)
