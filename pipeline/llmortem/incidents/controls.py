"""A restart that changed the quantization is an experiment: bad output in one run, and none in the other."""

import re
from typing import Any

import polars as pl

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.symptoms import GARBAGE
from llmortem.text.names import is_same_model

# The clean run must have served enough answers to expect this many bad ones at the failing run's rate.
_EXPECTED_FAILURES = 2
_LOWEST_RATE, _CLEAN_FACTOR = 0.2, 10
_TOKEN_ZERO = ["character_run", "token_zero", "empty_output"]
_QUANTIZATION_IN_NAME = re.compile(
    r"(?i)[-_.](?:awq|gptq|bnb|gguf|bf16|(?:nv|mx)?fp\d+|int\d|w\da\d+|\dbit|quantized|dynamic)(?![a-z])"
)


def apply_controls(findings: pl.DataFrame, runs: pl.DataFrame) -> pl.DataFrame:
    """`runs` needs `answers`, the number of answers examined in each."""
    is_garbage = pl.col("symptom").is_in([*GARBAGE, "fsm_rejection"])
    counts = (
        findings.filter(is_garbage & (pl.col("scope") == "request"))
        .group_by("server", start="run")
        .agg(bad=pl.len(), may_be_overflow=pl.col("symptom").is_in(_TOKEN_ZERO).any())
    )
    served = (
        runs.filter(pl.col("answers") > 0)
        .join(counts, on=["server", "start"], how="left")
        .with_columns(pl.col("bad").fill_null(0))
    )
    rows = served.to_dicts()
    for failing in (row for row in rows if row["bad"] >= max(2, _LOWEST_RATE * row["answers"])):
        rate = failing["bad"] / failing["answers"]
        clean = (
            row
            for row in sorted(rows, key=lambda row: abs(row["start"] - failing["start"]))
            if row["model"]
            and failing["model"]
            and is_same_model(_unquantized(row["model"]), _unquantized(failing["model"]))
            and row["answers"] * rate >= _EXPECTED_FAILURES
            and row["bad"] * _CLEAN_FACTOR <= row["answers"] * rate
        )
        found = next(((row, change) for row in clean if (change := _change(failing, row))), None)
        if found is None:
            continue
        control, (cause, setting) = found
        is_hit = (is_garbage & (pl.col("server") == failing["server"]) & (pl.col("run") == failing["start"])).fill_null(
            False
        )
        statement = (
            f"With {setting}, {failing['bad']} of {failing['answers']} answers were garbage. In another run of the "
            f"same model without it, {control['bad']} of {control['answers']} were."
        )
        fact = (
            findings.filter(is_hit)
            .sort("start")
            .head(1)
            .with_columns(
                scope=pl.lit("fact"),
                failures=pl.lit(None, pl.Int64),
                symptom=pl.lit("control_run"),
                cause=pl.lit(cause),
                confidence=pl.lit("likely"),
                statement=pl.lit(statement),
                path=pl.lit(control["path"], pl.String),
                line=pl.lit(control["line"], pl.Int64),
            )
        )
        findings = pl.concat(
            [findings.with_columns(cause=pl.when(is_hit).then(pl.lit(cause)).otherwise("cause")), fact]
        )
    return findings


def _unquantized(model: str) -> str:
    return _QUANTIZATION_IN_NAME.sub("", model)


def _change(failing: dict[str, Any], clean: dict[str, Any]) -> tuple[str, str] | None:
    """The one quantization that the clean run lacks. If the version or the dtype changed too, that proves nothing.

    AWQ and GPTQ bring float16 with them. Its overflow gives token 0, so other garbage still points to the weights.
    """
    bad, good = Run(failing), Run(clean)
    weights_differ = bad.get("quantization") != good.get("quantization")
    dtype_matters = failing["may_be_overflow"] or not weights_differ
    if bad.get("version") != good.get("version") or (dtype_matters and bad.get("dtype") != good.get("dtype")):
        return None
    if bad.has_quantized_cache and not good.has_quantized_cache and not weights_differ:
        return CAUSES.blamed_for("garbage_with_quantized_cache"), f"--kv-cache-dtype {bad.get('kv_cache_dtype')}"
    if bad.get("quantization") and weights_differ and bad.has_quantized_cache == good.has_quantized_cache:
        return CAUSES.blamed_for("garbage_with_quantized_weights"), f"{bad.get('quantization')} weights"
    return None
