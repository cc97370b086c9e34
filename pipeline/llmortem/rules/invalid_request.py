"""How invalid_request shows in requests."""

from collections.abc import Iterator

from llmortem.rules.terms import ERROR, HOW_IT_FAILED, IS_CLIENT_ERROR, IS_REAL_PROMPT, STATUS, RequestRule, say
from llmortem.settings import Thresholds


def request_rules(_: Thresholds) -> Iterator[RequestRule]:
    statement = say("was refused: {}", HOW_IT_FAILED)
    has_reason = ~ERROR.str.contains(r"^(?:HTTP )?(?:\d{3} ?)?(?:Bad Request)?$|^Client error '\d{3} ")
    in_benchmark = IS_CLIENT_ERROR & ~has_reason.fill_null(False) & ~IS_REAL_PROMPT
    yield RequestRule("refused_in_benchmark", in_benchmark, "suspected", statement)
    yield RequestRule(
        "refused",
        IS_CLIENT_ERROR & has_reason,
        "confirmed",
        statement,
        parameters={"status": STATUS, "error": ERROR.str.head(200)},
    )
    yield RequestRule("refused", IS_CLIENT_ERROR, "suspected", statement, parameters={"status": STATUS})
