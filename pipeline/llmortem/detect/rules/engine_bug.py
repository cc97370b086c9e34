"""The values in engine_bug's advice."""

from typing import Any

from llmortem.catalog.nearest import search_words


def more_parameters(found: dict[str, Any]) -> dict[str, Any]:
    return {"search": search_words(found.get("error", ""))}
