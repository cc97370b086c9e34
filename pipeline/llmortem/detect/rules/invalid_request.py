"""How invalid_request shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.detect.rules.terms import ERROR, HOW_IT_FAILED, IS_CLIENT_ERROR, IS_REAL_PROMPT, STATUS, RequestRule, say
from llmortem.settings import Thresholds


def request_rules(_: Thresholds) -> Iterator[RequestRule]:
    statement = say("was refused: {}", HOW_IT_FAILED)
    has_reason = ~ERROR.str.contains(r"^(?:HTTP )?(?:\d{3} ?)?(?:Bad Request)?$|^Client error '\d{3} ")
    in_benchmark = IS_CLIENT_ERROR & ~has_reason.fill_null(False) & ~IS_REAL_PROMPT
    yield RequestRule("refused_in_benchmark", in_benchmark, "suspected", statement)
    yield RequestRule(
        "refused",
        IS_CLIENT_ERROR & has_reason,
        # A server also answers 400 to a fault of its own. The reasons that can only be the caller's have signatures.
        "likely",
        statement,
        parameters={"status": STATUS, "error": ERROR.str.head(200)},
    )
    # A gateway's access log has only the status, which rules out no other reason for a refusal.
    is_bare = (STATUS == 400) & ERROR.is_null() & pl.col("recorded_by").is_not_null()
    for symptom, when in (("refused", IS_CLIENT_ERROR & ~is_bare), ("refused_without_reason", is_bare)):
        yield RequestRule(symptom, when, "suspected", statement, parameters={"status": STATUS})
