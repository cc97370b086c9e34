"""Times as whole microseconds from 1970, which is how alignment and resolving compare them."""

from datetime import datetime, timedelta

EPOCH = datetime(1970, 1, 1)
# A log without a year is staged in this one, which has a 29 February. Each New Year adds four, to keep that true.
STAND_IN_YEAR = 2000


def micros(moment: datetime) -> int:
    """The time as written, whatever its zone."""
    return (moment.replace(tzinfo=None) - EPOCH) // timedelta(microseconds=1)
