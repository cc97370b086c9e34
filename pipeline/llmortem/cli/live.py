"""The flags of `llmortem run` that look into a live problem without a settings file."""

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any
from zoneinfo import ZoneInfo

import typer

from llmortem.errors import LlmortemError
from llmortem.times.typed import LONGEST, moment_in

if TYPE_CHECKING:
    from llmortem.settings import Settings

_DEFAULT_SINCE = "2h"

PrometheusOption = Annotated[
    str | None, typer.Option("--prometheus", metavar="URL", help="Fetch metrics from here, not the configured sources.")
]
LokiOption = Annotated[
    str | None, typer.Option("--loki", metavar="URL", help="Fetch logs from here, not the configured sources.")
]
SinceOption = Annotated[
    str | None,
    typer.Option(
        "--since",
        metavar="WHEN",
        help=f"The period to fetch and judge: 90m, 1d, or a time. With a URL, the default is {_DEFAULT_SINCE}.",
    ),
]
TenantOption = Annotated[str | None, typer.Option("--tenant", metavar="ID", help="X-Scope-OrgID, for Loki and Mimir.")]
LokiSelectorOption = Annotated[
    str | None,
    typer.Option("--loki-selector", metavar="LOGQL", help="The engine's streams. Default: found by their labels."),
]


def apply_live_flags(
    settings: "Settings",
    prometheus: str | None,
    loki: str | None,
    since: str | None,
    tenant: str | None,
    loki_selector: str | None,
) -> tuple["Settings", datetime | None]:
    """The settings with just the servers that the flags name, and the start of the period."""
    from llmortem.settings import Loki, Prometheus

    if loki_selector and not loki:
        raise LlmortemError("--loki-selector needs --loki URL.")
    if prometheus or loki:
        servers = {
            "prometheus": _entries(Prometheus, settings.prometheus, prometheus, tenant=tenant),
            "loki": _entries(Loki, settings.loki, loki, tenant=tenant, selector=loki_selector),
        }
        settings, since = settings.model_copy(update={"sources": [], **servers}), since or _DEFAULT_SINCE
    elif tenant or (since and not settings.queried_servers):
        raise LlmortemError(f"{'--tenant' if tenant else '--since'} needs --prometheus URL or --loki URL.")
    if not since:
        return settings, None
    # This is a person's look, not a scheduled batch: a mistyped URL must not page anyone.
    return settings.model_copy(update={"notify": [], "textfile": None}), _start_of(since, settings.report_timezone)


def _entries(kind: Any, configured: list[Any], url: str | None, **flags: str | None) -> list[Any]:
    from pydantic import ValidationError

    if url is None:
        return []
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    known = [entry.model_dump() for entry in configured if entry.url.rstrip("/") == url] or [{"url": url}]
    try:
        return [kind.model_validate(keys | {key: value for key, value in flags.items() if value}) for keys in known]
    except ValidationError:
        raise LlmortemError(f"--tenant {flags['tenant']!r} has characters that no tenant's id has.") from None


def _start_of(text: str, zone: str) -> datetime:
    start, now = moment_in(text, ZoneInfo(zone)), datetime.now(UTC)
    if not now - LONGEST - timedelta(minutes=1) <= start < now:
        raise LlmortemError(f"--since {text!r} is {start:%F %T} UTC. Give a time in the last {LONGEST.days} days.")
    return start
