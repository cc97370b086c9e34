"""The options that every command takes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from llmortem.lake.store import Lake
    from llmortem.settings import Settings

LakeOption = Annotated[
    Path | None,
    typer.Option("--lake", metavar="DIR", help="The folder of stored tables. Default: the `lake` setting."),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="The settings file. Default: $LLMORTEM_CONFIG, else ./llmortem.toml."
    ),
]
SchedulerOption = Annotated[
    str | None,
    typer.Option("--scheduler", metavar="ADDRESS", help="A Dask scheduler whose workers share the lake's storage."),
]
WaitOption = Annotated[
    float, typer.Option("--wait", metavar="SECONDS", min=0, help="How long to wait for another run to end.")
]


def open_project(lake: Path | None, config: Path | None) -> "tuple[Lake, Settings]":
    from llmortem.lake.store import Lake
    from llmortem.settings import load_settings

    settings = load_settings(config)
    return Lake(lake or Path(settings.lake)), settings


def open_lake(lake: Path | None, config: Path | None) -> "Lake":
    """For a command that needs no other setting. Loading them takes a third of a short query's time."""
    from llmortem.lake.store import Lake

    return Lake(lake) if lake and not config else open_project(lake, config)[0]
