"""Each day's summaries, kept in the lake's summaries/, so that a check reads only the parts that are new."""

import hashlib
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from pathlib import Path

import polars as pl

from llmortem.lake.store import Lake
from llmortem.quality.suites import Suite

# Raise this when a suite's `summarise` changes.
_VERSION = 1
# A Parquet file's footer has the size and the range of values of every column chunk.
_FOOTER_BYTES = 1 << 14


def summary_path(lake: Lake, suite: Suite, day: str) -> Path:
    return lake.root / "summaries" / f"{suite.table.name}.{day}.v{_VERSION}.parquet"


def renew_summary(lake: Lake, suite: Suite, day: str, executor: Executor | None = None) -> None:
    path, stamps = summary_path(lake, suite, day), {_stamp(file): file for file in _files(lake, suite, day)}
    parts = [_summary(suite, [], "")]
    with suppress(FileNotFoundError, pl.exceptions.ComputeError):
        parts.append(pl.read_parquet(path, glob=False).filter(pl.col("stamp").is_in(list(stamps))))
    new = sorted(stamps.keys() - set(parts[-1]["stamp"].unique()))
    parts += (executor.map if executor else map)(partial(_summary, suite), [[stamps[stamp]] for stamp in new], new)
    rows = pl.concat(parts)
    rows.sort(rows.columns).write_parquet(scratch := lake.scratch())
    path.parent.mkdir(exist_ok=True)
    lake.install(scratch, path)


def scan_summaries(lake: Lake, suite: Suite, days: list[str]) -> pl.LazyFrame:
    """Of days that have not changed since they were checked. One that has no summary yet gets it now."""
    for day in days:
        if not lake.is_readable(summary_path(lake, suite, day)):
            renew_summary(lake, suite, day)
    paths = [summary_path(lake, suite, day) for day in days]
    return pl.scan_parquet(paths, glob=False) if paths else _summary(suite, [], "").lazy()


def _files(lake: Lake, suite: Suite, day: str) -> list[Path]:
    return list(lake.files(suite.table, [day], published=True).values())


def _summary(suite: Suite, files: list[Path], stamp: str) -> pl.DataFrame:
    return suite.summarise(suite.table.scan(files)).with_columns(stamp=pl.lit(stamp)).collect()


def _stamp(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _FOOTER_BYTES, 0))
        return f"{path.stem}/{hashlib.blake2b(file.read(), digest_size=8).hexdigest()}"
