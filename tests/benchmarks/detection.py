"""Degenerate-output detection on the answers of a trace, which both sides get in memory.

Each function reads the trace, and returns the work to be timed. That writes the lines that it flags.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from llmortem.catalog.symptoms import DEGENERATE
from llmortem.detect.rules import functions_named
from llmortem.lake.tables import REQUESTS
from llmortem.readers.traces.features import add_features
from llmortem.settings import Settings
from tests.benchmarks.baselines.trace_loop import events_of, pieces_of
from tests.synthetic.text import TOKEN


def answers(source: Path) -> Iterator[dict[str, Any]]:
    with source.open(encoding="utf-8") as lines:
        for number, line in enumerate(lines, 1):
            record = json.loads(line)
            if choices := [choice for event in events_of(record) for choice in event.get("choices", ())]:
                yield {
                    "line": number,
                    "content": "".join(pieces_of(choices)),
                    "finish_reason": choices[-1]["finish_reason"],
                    "expects_json": "response_format" in record["request"],
                }


def detect_with_llmortem(source: Path, target: Path) -> Callable[[], None]:
    """The text features, then every request rule whose symptom is a malformed output.

    Cutting and masking the stored excerpt is no part of detection. The row for traces times it.
    """
    settings = Settings(store_text="none")
    rows = pl.DataFrame(list(answers(source))).with_columns(reasoning=None, arguments=None, has_answer=True)

    def work() -> None:
        rules = [rule for _, rules_of in functions_named("request_rules") for rule in rules_of(settings.thresholds)]
        is_degenerate = pl.any_horizontal(rule.when for rule in rules if rule.symptom in DEGENERATE)
        # The rules also look at the server's settings, which are unknown here.
        unknown = set(is_degenerate.meta.root_names()) - set(REQUESTS.names)
        requests = REQUESTS.conform(add_features(rows, settings)).lazy()
        requests = requests.with_columns(pl.lit(None, pl.String).alias(name) for name in unknown)
        requests.filter(is_degenerate).select("line").collect().write_parquet(target)

    return work


def detect_with_degen_guard(source: Path, target: Path) -> Callable[[], None]:
    """One guard with its defaults, fed a token at a time, and stopped at the first alarm."""
    from degen_guard import DegenGuard

    shared: dict[str, str] = {}
    streams = [
        (answer["line"], [shared.setdefault(token, token) for token in TOKEN.findall(answer["content"])])
        for answer in answers(source)
    ]

    def work() -> None:
        guard, flagged = DegenGuard(), []
        for line, tokens in streams:
            guard.reset()
            for token in tokens:
                if guard.feed(token)[0]:
                    flagged.append(line)
                    break
        pl.DataFrame({"line": flagged}, schema={"line": pl.Int64}).write_parquet(target)

    return work
