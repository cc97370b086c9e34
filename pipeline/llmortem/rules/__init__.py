"""The arithmetic on requests and gauges that recognises a cause.

A module named after a cause may define `request_rules(thresholds)`, which yields `terms.RequestRule`s, and
`window_rule(readings, thresholds)`, which returns stretches of time (see `readings`).
"""

from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from llmortem.catalog import CAUSES


def functions_named(name: str) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Each cause's id with its function of that name, in the catalogue's order."""
    modules = {path.stem for path in Path(__file__).parent.glob("*.py")}
    for cause_id in CAUSES:
        if cause_id in modules and (function := getattr(import_module(f"{__name__}.{cause_id}"), name, None)):
            yield cause_id, function
