"""How sampling_misconfigured shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.detect.rules.terms import IS_NEARLY_GREEDY, IS_SCRIPT_SALAD, IS_WORD_SALAD, RequestRule, say
from llmortem.settings import Thresholds

# Model cards recommend a temperature up to 1, a repetition penalty up to 1.1 and a frequency penalty near 0.
_TOO_HIGH = {"temperature": 1.3, "repetition_penalty": 1.15, "frequency_penalty": 0.5}


def request_rules(_: Thresholds) -> Iterator[RequestRule]:
    for name, limit in _TOO_HIGH.items():
        value = pl.col(name)
        # The symptom is the one that NaN gives too, so that a setting which explains it comes first.
        for symptom, is_salad in (("script_salad", IS_SCRIPT_SALAD), ("word_salad", IS_WORD_SALAD)):
            yield RequestRule(
                symptom,
                is_salad & (value >= limit),
                "likely",
                say(f"ends in unrelated words, and was sampled with {name}={{}}", value),
                id=name,
                parameters={"value": value},
            )
    yield RequestRule(
        "word_salad",
        IS_WORD_SALAD & ~IS_NEARLY_GREEDY,
        "suspected",
        say("ends in unrelated words: hardly one comes twice, and they form no sentences"),
    )
