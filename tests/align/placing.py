"""Ingest and alignment alone, which is all that a test of servers and clocks needs."""

from llmortem.batch import open_batch
from llmortem.lake.store import Lake
from llmortem.lake.tables import SERVER_RUNS, SOURCES
from llmortem.settings import Settings
from llmortem.stages import ALIGN


def placed(folder, **settings):
    """Align `folder`/in into the lake beside it."""
    lake = Lake(folder / "lake")
    with open_batch(lake, Settings(**settings), [str(folder / "in")]) as batch:
        batch.ingest()
        batch.run(ALIGN)
    return lake


def ends(lake):
    """How each server's runs ended."""
    runs = lake.read(SERVER_RUNS).group_by("server").agg("end_reason")
    return dict(runs.iter_rows())


def sources(lake, *columns):
    """The kinds of data on each server."""
    rows = lake.read(SOURCES).drop_nulls("server").group_by("server", *columns).agg("kind").iter_rows()
    return {(row[:-1] if columns else row[0]): sorted(set(row[-1])) for row in rows}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def prefixed(prefix, log):
    return "".join(prefix + line for line in log.text().splitlines(keepends=True))


def interleaved(logs):
    """One text from logs by their prefixes."""
    lines = [(at, prefix + line) for prefix, log in logs.items() for at, line in log.lines]
    return "".join(f"{line}\n" for _, line in sorted(lines, key=lambda line: line[0]))
