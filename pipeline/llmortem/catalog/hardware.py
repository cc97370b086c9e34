"""Accelerators and their platforms, from hardware.toml."""

import re
from functools import cache, lru_cache

from msgspec import field

from llmortem.catalog.files import FOLDER, CatalogEntry, as_model, read_toml


class Gpu(CatalogEntry, frozen=True, kw_only=True):
    pattern: str
    platform: str
    capability: float | None = None


class _Platform(CatalogEntry, frozen=True, kw_only=True):
    signs: str = "(?!)"
    words: dict[str, str] = field(default_factory=dict)


class _Hardware(CatalogEntry, frozen=True, kw_only=True):
    gpu: tuple[Gpu, ...]
    platform: dict[str, _Platform]


@cache
def _hardware() -> _Hardware:
    return as_model(read_toml(FOLDER / "hardware.toml"), _Hardware, FOLDER / "hardware.toml")


def find_gpu(text: str) -> tuple[str, Gpu] | None:
    """The first accelerator that a text names, as written there. A count may be joined to it, as in `8xH100`."""
    found = (
        (name, gpu)
        for gpu in _hardware().gpu
        if (name := re.search(rf"(?i)(?:(?<![\w.:=/])|(?<=\dx))(?:{gpu.pattern})(?=s?\b|x\d|_)", text))
    )
    first = min(found, key=lambda pair: pair[0].start(), default=None)
    return (first[0][0], first[1]) if first else None


@lru_cache(maxsize=1)
def platform_shown(text: str) -> str | None:
    """The platform that an error's words or frames show, other than CUDA."""
    return next((name for name, platform in _hardware().platform.items() if re.search(platform.signs, text)), None)


def device_word(platform: str | None, name: str) -> str | None:
    """A platform's tool or variable, such as its `monitor`."""
    platforms = _hardware().platform
    return platforms.get(platform or "cuda", platforms["cuda"]).words.get(name)
