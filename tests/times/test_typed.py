"""Every command reads times and lengths of time through one parser."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from llmortem.errors import LlmortemError
from llmortem.times.typed import length_of, moment_in

BERLIN = ZoneInfo("Europe/Berlin")


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("1w", 10080), ("1h30m", 90), ("1.5 hours", 90), ("45 min", 45), ("120S", 2)],
)
def test_a_length_is_also_a_time_that_long_ago(text, minutes):
    length = timedelta(minutes=minutes)
    assert length_of(text, "--window") == length
    for typed in (text, f"{text} ago"):
        assert abs(datetime.now(UTC) - length - moment_in(typed, BERLIN)) < timedelta(minutes=1)


@pytest.mark.parametrize("text", ["5", "0h", "3 months", "500ms", "400d", "-1h"])
def test_what_is_no_length_is_refused(text):
    with pytest.raises(LlmortemError, match="is not a length of time"):
        length_of(text, "--window")


@pytest.mark.parametrize("text", ["2026-12-21T14:30", "2026-12-21 13:30 UTC", "2026-12-21T15:30+02:00"])
def test_a_time_without_a_zone_is_in_the_given_one(text):
    assert moment_in(text, BERLIN) == datetime(2026, 12, 21, 13, 30, tzinfo=UTC)
