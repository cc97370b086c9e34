"""Each engine's flags and features by version, from engines/NAME.toml."""

import re
from functools import cache, lru_cache

from msgspec import field
from packaging.version import Version

from llmortem.catalog.files import FOLDER, CatalogEntry, as_model, read_toml

DEFAULT_ENGINE = "vllm"
ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang", "tensorrt-llm": "TensorRT-LLM"}


@lru_cache(maxsize=256)
def release_of(printed: str | None) -> Version | None:
    """The release that a build belongs to. A build without its tags calls itself 0.1.dev, which says nothing."""
    found = re.match(r"\d+\.\d+(?:\.\d+)?", printed or "")
    return None if found is None or found[0] in ("0.0", "0.1", "0.0.0") else Version(found[0])


class Versioned(CatalogEntry, frozen=True, kw_only=True):
    since: str | None = None
    before: str | None = None

    def holds_in(self, release: Version | None) -> bool:
        """An unknown release counts as the newest."""
        if release is None:
            return self.before is None
        return (self.since is None or Version(self.since) <= release) and (
            self.before is None or release < Version(self.before)
        )


class Flag(Versioned, frozen=True, kw_only=True):
    flag: str
    setting: str | None = None
    """Its name among the logged arguments, where that is not the flag's own."""
    default: str | int | float | bool | None = None
    is_all_by_default: bool = False
    """For a share: unset, it is the whole on a GPU, though not on other devices."""

    @property
    def logged_as(self) -> str:
        return self.setting or self.flag.removeprefix("--").replace("-", "_")


class Feature(CatalogEntry, frozen=True, kw_only=True):
    """Something that can be switched off to see whether it is behind a crash or a stall."""

    name: str
    setting: str
    pattern: str = "."
    """The values of the setting with which it is on."""
    on_since: str | None = None
    """The release from which it is on unless switched off."""
    off_with: str | None = None
    """A setting that switches it off, or leaves it off by default."""
    never_on: tuple[str, ...] = ()
    """The platforms that lack it."""
    switch_off: str


class Engine(CatalogEntry, frozen=True, kw_only=True):
    tracker: str
    """The address of its issue tracker."""
    flags: dict[str, list[Flag]]
    """For each meaning, named as in vLLM, its spellings."""
    features: list[Feature] = field(default_factory=list, name="feature")
    """The most suspect first."""
    variables: dict[str, str] = field(default_factory=dict)
    """Its own names for the variables of vLLM that advice names."""

    def flag(self, meaning: str, release: Version | None) -> Flag | None:
        return next((flag for flag in self.flags.get(meaning, []) if flag.holds_in(release)), None)


@cache
def load_engine(name: str) -> Engine:
    path = FOLDER / "engines" / f"{name}.toml"
    return as_model(read_toml(path), Engine, path)
