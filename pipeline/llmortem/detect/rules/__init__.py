"""The arithmetic on requests and gauges that recognises a cause.

A module named after a cause may define `request_rules(thresholds)`, which yields `terms.RequestRule`s, and
`window_rule(readings, thresholds)`, which returns stretches of time (see `readings`). Its
`more_parameters(found)` works out values for advice from those that a signature found.
"""

from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from llmortem.catalog import CAUSES


@cache
def _modules() -> frozenset[str]:
    return frozenset(path.stem for path in Path(__file__).parent.glob("*.py"))


def functions_named(name: str, *cause_ids: str) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Each cause's id with its function of that name, in the catalogue's order."""
    for cause_id in cause_ids or CAUSES:
        if cause_id in _modules() and (function := getattr(import_module(f"{__name__}.{cause_id}"), name, None)):
            yield cause_id, function
