"""A restart that changed the quantization is an experiment: bad output in one run, and none in the other."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from llmortem.catalog import CAUSES, Run
from llmortem.incidents.findings import IS_GARBAGE
from llmortem.incidents.rows import RunRow, rows_as
from llmortem.text.names import is_same_model

# The clean run must have served enough answers to expect this many bad ones at the failing run's rate.
_EXPECTED_FAILURES = 2
_LOWEST_RATE, _CLEAN_FACTOR = 0.2, 10
_QUANTIZATION_IN_NAME = re.compile(
    r"(?i)[-_.](?:awq|gptq|bnb|gguf|bf16|(?:nv|mx)?fp\d+|int\d|w\da\d+|\dbit|quantized|dynamic)(?![a-z])"
)


class Control(NamedTuple):
    """A run whose garbage another run shows to come from its quantization."""

    server: str
    run: int
    cause: str
    statement: str
    path: str | None
    line: int | None
    """Where the clean run's settings are."""


def find_controls(runs: pl.DataFrame) -> Iterator[Control]:
    served = rows_as(runs.filter(pl.col("answers") > 0), RunRow)
    for failing in (run for run in served if run["garbage"] >= max(2, _LOWEST_RATE * run["answers"])):
        rate = failing["garbage"] / failing["answers"]
        clean = (
            run
            for run in sorted(served, key=lambda run: abs(run["start"] - failing["start"]))
            if run["model"]
            and failing["model"]
            and is_same_model(_unquantized(run["model"]), _unquantized(failing["model"]))
            and run["answers"] * rate >= _EXPECTED_FAILURES
            and run["garbage"] * _CLEAN_FACTOR <= run["answers"] * rate
        )
        if found := next(((run, change) for run in clean if (change := _change(failing, run))), None):
            control, (cause, setting) = found
            statement = (
                f"With {setting}, {failing['garbage']} of {failing['answers']} answers were garbage. In another run "
                f"of the same model without it, {control['garbage']} of {control['answers']} were."
            )
            yield Control(failing["server"], failing["start"], cause, statement, control["path"], control["line"])


def apply_controls(findings: pl.DataFrame, controls: list[Control]) -> pl.DataFrame:
    """Give those runs' garbage its cause, and add the comparison as a fact to each day of it."""
    for control in controls:
        is_hit = (IS_GARBAGE & (pl.col("server") == control.server) & (pl.col("run") == control.run)).fill_null(False)
        facts = (
            findings.filter(is_hit)
            .sort("start", "id")
            .unique("day", keep="first", maintain_order=True)
            .with_columns(
                scope=pl.lit("fact"),
                failures=pl.lit(None, pl.Int64),
                symptom=pl.lit("control_run"),
                cause=pl.lit(control.cause),
                confidence=pl.lit("likely"),
                statement=pl.lit(control.statement),
                path=pl.lit(control.path, pl.String),
                line=pl.lit(control.line, pl.Int64),
            )
        )
        blamed = findings.with_columns(cause=pl.when(is_hit).then(pl.lit(control.cause)).otherwise("cause"))
        findings = pl.concat([blamed, facts])
    return findings


def _unquantized(model: str) -> str:
    return _QUANTIZATION_IN_NAME.sub("", model)


def _change(failing: RunRow, clean: RunRow) -> tuple[str, str] | None:
    """The one quantization that the clean run lacks. If the version or the dtype changed too, that proves nothing.

    AWQ and GPTQ bring float16 with them. Its overflow gives token 0, so other garbage still points to the weights.
    """
    bad, good = Run({**failing}), Run({**clean})
    weights_differ = bad.get("quantization") != good.get("quantization")
    dtype_matters = failing["token_zero"] > 0 or not weights_differ
    if bad.get("version") != good.get("version") or (dtype_matters and bad.get("dtype") != good.get("dtype")):
        return None
    if bad.has_quantized_cache and not good.has_quantized_cache and not weights_differ:
        return CAUSES.blamed_for("garbage_with_quantized_cache"), f"--kv-cache-dtype {bad.get('kv_cache_dtype')}"
    if bad.get("quantization") and weights_differ and bad.has_quantized_cache == good.has_quantized_cache:
        return CAUSES.blamed_for("garbage_with_quantized_weights"), f"{bad.get('quantization')} weights"
    return None
