"""Root causes for vLLM failures, from logs, Prometheus scrapes and request traces.

The public Python interface is `connect`, `LlmortemError` and the Dagster module `llmortem.definitions`.
Every other module is internal.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from llmortem.errors import LlmortemError

if TYPE_CHECKING:
    import duckdb

__all__ = ["LlmortemError", "connect"]


def connect(lake: str | os.PathLike[str], *, snapshot: bool = True) -> duckdb.DuckDBPyConnection:
    """Open a lake as an in-memory DuckDB database of views and macros. It never blocks a batch run.

    The tables stay as they are now. Without `snapshot` they follow the lake, and a query can fail during a run.
    """
    from llmortem.lake.catalog import open_views
    from llmortem.lake.store import Lake

    return open_views(Lake(Path(lake)), snapshot=snapshot)
