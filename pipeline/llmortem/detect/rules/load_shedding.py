"""How load_shedding shows in requests."""

from collections.abc import Iterator

from llmortem.detect.rules.terms import HOW_IT_FAILED, STATUS, RequestRule, say
from llmortem.settings import Thresholds


def request_rules(_: Thresholds) -> Iterator[RequestRule]:
    statement = say("was turned away: {}", HOW_IT_FAILED)
    yield RequestRule("refused", STATUS == 429, "confirmed", statement, parameters={"status": STATUS})
