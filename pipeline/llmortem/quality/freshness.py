"""No data is not health: finds the configured sources that have gone quiet."""

import re
from datetime import datetime

import polars as pl

from llmortem.lake.store import Lake
from llmortem.lake.tables import SOURCES
from llmortem.settings import Settings
from llmortem.text.names import public_name
from llmortem.text.words import duration


def quiet_sources(lake: Lake, settings: Settings, now: datetime) -> list[str]:
    """A sentence for each source whose newest record is older than its `quiet_after_hours`."""
    return [sentence for sentence in quiet_by_source(lake, settings, now).values() if sentence]


def quiet_by_source(lake: Lake, settings: Settings, now: datetime) -> dict[str, str | None]:
    """Each configured source's name, with such a sentence if it is quiet."""
    manifest = lake.manifest()
    newest = dict(lake.read(SOURCES).group_by("path").agg(pl.col("last_at").max()).iter_rows())
    sources = [source for source in manifest.sources.values() if source.path in newest]
    watched = []
    for input_path in settings.sources:
        name = public_name(input_path.path)
        pattern = re.compile(".*".join(map(re.escape, re.split(r"\*+/?|\?|\[[^\]]*\]", name))) + "(?:$|!?/)")
        paths = [source.path for source in sources if pattern.match(source.current_path) or pattern.match(source.path)]
        watched.append((name, input_path.quiet_after_hours, paths))
    watched += [
        (server.source_name, server.quiet_after_hours, [server.source_name]) for server in settings.queried_servers
    ]
    quiet: dict[str, str | None] = {}
    for name, hours, paths in watched:
        times = [newest[path] for path in paths if path in newest]
        quiet[name] = None
        if not times:
            quiet[name] = f"{name} has given no records yet."
        elif (age := (now - max(times)).total_seconds()) > hours * 3600:
            quiet[name] = f"{name} has been quiet for {duration(age)}; its last record is from {max(times):%F %T} UTC."
    return quiet
