"""`--prometheus`, `--loki` and `--since`, up to the settings that they give."""

from datetime import UTC, datetime

import pytest

from llmortem.cli.live import apply_live_flags
from llmortem.errors import LlmortemError
from llmortem.settings import Settings

CONFIGURED = Settings(
    sources=[{"path": "/logs"}],
    prometheus=[{"url": "http://mimir/", "tenant": "team-a"}],
    notify=[{"url_env": "SLACK"}],
)


def apply(settings=CONFIGURED, **flags):
    return apply_live_flags(
        settings, **dict.fromkeys(("prometheus", "loki", "since", "tenant", "loki_selector")) | flags
    )


def test_without_flags_nothing_changes():
    assert apply() == (CONFIGURED, None)


def test_a_url_replaces_the_sources_keeps_its_configured_keys_and_notifies_nobody():
    settings, _ = apply(prometheus="http://mimir", loki="loki:3100", loki_selector='{app="chat"}')
    assert (settings.sources, settings.notify, settings.prometheus) == ([], [], CONFIGURED.prometheus)
    assert [(loki.url, loki.selector) for loki in settings.loki] == [("http://loki:3100", '{app="chat"}')]


@pytest.mark.parametrize(
    ("since", "minutes"), [(None, 120), ("90m", 90), ("1h30m", 90), ("1.5h", 90), ("2 days ago", 2880), ("45 min", 45)]
)
def test_spans(since, minutes):
    _, start = apply(loki="http://loki", since=since)
    assert round((datetime.now(UTC) - start).total_seconds() / 60) == minutes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"loki": "x", "since": "2"}, "is not a date or time"),
        ({"loki": "x", "since": "3 months"}, "is not a date or time"),
        ({"loki": "x", "since": "2999-01-01"}, "Give a time in the last 366 days"),
        ({"loki": "x", "since": "99999999999w"}, "is not a date or time"),
        ({"loki": "x", "tenant": "a\nb"}, "no tenant's id"),
        ({"since": "2h"}, "--since needs --prometheus"),
        ({"prometheus": "x", "loki_selector": "{}"}, "--loki-selector needs --loki"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(LlmortemError, match=message):
        apply(Settings(), **flags)
