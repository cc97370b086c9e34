"""Signature matching on a server-day's log, into which every example of the catalogue is mixed as an error."""

from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import polars as pl

from llmortem.batch import open_batch
from llmortem.catalog import CAUSES
from llmortem.catalog.matcher import Matcher, harmless_signatures
from llmortem.detect import error_findings
from llmortem.lake.store import Lake
from llmortem.lake.tables import LOG_EVENTS, SERVER_RUNS
from llmortem.settings import Settings

REPEATS = 20


def match_signatures(source: Path, target: Path, every: int) -> Callable[[], None]:
    """With every nth signature of the catalogue."""
    lake = Lake(target.with_name(f"{target.name}-lake"))
    with open_batch(lake, Settings(), [str(source)]) as batch:
        batch.ingest()
        batch.find_incidents()
    events, runs = lake.read(LOG_EVENTS), lake.read(SERVER_RUNS)
    signatures = [(cause, signature) for cause in CAUSES.values() for signature in cause.signatures]
    examples = [example for _, signature in signatures for example in signature.matches] * REPEATS
    errors = events.sample(len(examples), with_replacement=True, seed=0).with_columns(
        message=pl.Series(examples), kind=pl.lit("error"), level=pl.lit("ERROR"), line=-1 - pl.int_range(pl.len())
    )
    pl.concat([events, errors]).sort("logged_at").write_parquet(mixed := lake.root / "mixed.parquet")
    entries = [*((None, signature) for signature in harmless_signatures()), *signatures][::every]

    def work() -> None:
        matcher = Matcher(entries)
        with patch.object(error_findings, "matcher_for", lambda _: matcher):
            error_findings.error_findings(pl.scan_parquet(mixed), runs, Settings()).write_parquet(target)

    return work
