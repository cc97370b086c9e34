"""How grammar_desync shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.detect.rules.terms import HAS_FAILED, RequestRule, say
from llmortem.settings import Thresholds


def request_rules(_: Thresholds) -> Iterator[RequestRule]:
    was_rejected = pl.col("fsm_failures") > 0
    statement = pl.lit("sampled {token}, which its grammar rejected")
    token = {"token_id": pl.col("fsm_token_id")}
    has_suffered = HAS_FAILED | pl.col("is_json_broken").fill_null(False)
    yield RequestRule("grammar_rejection", was_rejected & has_suffered, "likely", statement, parameters=token)
    is_unseen = pl.col("features_version").is_null()
    yield RequestRule(
        "grammar_rejection", was_rejected & is_unseen, "suspected", statement, needs_support=True, parameters=token
    )
    yield RequestRule(
        "broken_json", pl.col("is_json_broken"), "suspected", say("finished under a JSON grammar, and does not parse")
    )
