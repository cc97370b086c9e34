"""No data is not health: finds the configured sources that have gone quiet."""

import re
from datetime import datetime

import polars as pl

from llmortem.lake.store import Lake
from llmortem.lake.tables import SOURCES
from llmortem.names import public_name
from llmortem.settings import Settings
from llmortem.words import duration


def quiet_sources(lake: Lake, settings: Settings, now: datetime) -> list[str]:
    """A sentence for each source whose newest record is older than its `quiet_after_hours`."""
    manifest = lake.manifest()
    newest = dict(lake.read(SOURCES).group_by("path").agg(pl.col("last_at").max()).iter_rows())
    locations = [(source.path, source.quiet_after_hours) for source in settings.sources]
    locations += [(server.url, server.quiet_after_hours) for server in settings.prometheus]
    quiet = []
    for location, hours in locations:
        name = public_name(location)
        pattern = re.compile(".*".join(map(re.escape, re.split(r"\*+/?|\?|\[[^\]]*\]", name))) + "(?:$|!?/)")
        times = [
            newest[s.path]
            for s in manifest.sources.values()
            if s.path in newest and (pattern.match(s.current_path) or pattern.match(s.path))
        ]
        if not times:
            quiet.append(f"{name} has given no records yet.")
        elif (age := (now - max(times)).total_seconds()) > hours * 3600:
            quiet.append(f"{name} has been quiet for {duration(age)}; its last record is from {max(times):%F %T} UTC.")
    return quiet
