"""Finds that several servers wrote one log at the same time, where no prefix names them."""

import re

import polars as pl

AT = pl.col("written_at").cast(pl.Int64) / 1e6 + 3600 * pl.col("fold")
"""Seconds that go on rising where the clock is set back for winter."""
PERIOD_S = 10
"""vLLM prints its gauges this often, so each server's come at their own moment of the period."""
_KIND, _MESSAGE, _PROCESS = pl.col("kind"), pl.col("message"), pl.col("process")
_IS_PART = pl.any_horizontal(_PROCESS.str.starts_with(name) for name in ("ApiServer_", "EngineCore")).fill_null(False)
IS_TICK = (_KIND == "stats") & _MESSAGE.str.starts_with("Engine 000") & ~_IS_PART
"""A stats line that a server prints once in each period."""
IS_FRONT = IS_TICK | ((_KIND == "start") & ~_IS_PART)
"""A record of a server's main process."""
_READY = ("Starting vLLM API server 0", "Starting vLLM API server on", "Starting vLLM server", "The server is fired")
IS_READY = (_KIND == "ready") & pl.any_horizontal(_MESSAGE.str.starts_with(words) for words in _READY)
"""A server says one of these once."""
_LETTERS = {
    "T": IS_TICK,
    "S": IS_FRONT,
    "R": IS_READY,
    "F": (_KIND == "engine_death") & _MESSAGE.str.starts_with("EngineCore failed to start"),
    "E": _KIND.is_in(["shutdown", "engine_death"]),
    "X": _KIND == "error",
}
# S is a start, R ready, F a failed start, E another end, X an error, T a stats line, and C one that keeps its pace.
_OVERLAPPING_STARTS = re.compile(
    r"""SC | S[TC]+[RF] | SF[FE]*[TC]  # gauges come while a server is starting
    | S[TC]*S[TC]*(?:R[TCE]*[RF]|F[FETC]*R)  # two starts each have their outcome
    | S[RTC]*S[RTC]*E[EC]*T[TC]{2}  # after two starts and one end, gauges begin again""",
    re.VERBOSE,
)
# A start fails in a log that shows when a server is ready, and gauges go on.
_OUTLIVED_START = re.compile(r"R[TCX]*SX[EX]*[TC]X*[TC]")
_GAPS, _SPAN_S = 8, 60


def origins_with_overlaps(records: pl.DataFrame) -> list[str]:
    """The origins, as `records` have them, whose lines no single server could have written."""
    parts = records.filter(_KIND.is_in(["stats", "start"])).partition_by("origin", as_dict=True).items()
    doubted = (origin for (origin,), rows in parts if _may_overlap(rows))
    return [origin for origin in doubted if _overlaps(records.filter(origin=origin))]


def _may_overlap(steps: pl.DataFrame) -> bool:
    """A quick test, which most logs of one server fail."""
    is_stats = steps["kind"] == "stats"
    at = steps.select(AT.filter(is_stats).drop_nulls()).to_series().to_numpy()
    is_too_often = (at[_GAPS:] - at[:-_GAPS] <= _SPAN_S).any()
    return bool(
        is_too_often or (steps["kind"][1:] == "start").any() or steps["process"].filter(is_stats).n_unique() > 1
    )


def _overlaps(records: pl.DataFrame) -> bool:
    steps = records.filter(pl.any_horizontal(_LETTERS.values()))
    # Two handlers may each write every line.
    steps = steps.unique(["written_at", "fold", "process", "message"], keep="first", maintain_order=True)
    return _have_turns_by_pid(records) or _have_overlapping_starts(steps) or _tick_too_often(steps.filter(IS_TICK))


def _have_turns_by_pid(records: pl.DataFrame) -> bool:
    """Whether a main process writes again after another one did, and has not started anew under its old pid."""
    pids = [name for name in records.filter(IS_FRONT)["process"].unique() if " pid=" in (name or "")]
    if len(pids) < 2:
        return False
    fronts = records.filter(_PROCESS.is_in(pids), _KIND.is_in(["start", "stats", "access", "shutdown", "engine_death"]))
    is_back = (_PROCESS.shift() != _PROCESS) & ~_PROCESS.is_first_distinct() & (_KIND != "start")
    return bool(fronts.select(is_back.any()).item())


def _have_overlapping_starts(steps: pl.DataFrame) -> bool:
    since_tick = AT - pl.when(IS_TICK).then(AT).forward_fill().shift()
    keeps_pace = pl.when(IS_TICK & since_tick.is_between(PERIOD_S - 1, PERIOD_S + 1)).then(pl.lit("C"))
    letter = pl.coalesce(keeps_pace, *(pl.when(test).then(pl.lit(name)) for name, test in _LETTERS.items()))
    letters = steps.select(letter.str.join()).item()
    return bool(_OVERLAPPING_STARTS.search(letters.replace("X", "")) or _OUTLIVED_START.search(letters))


def _tick_too_often(ticks: pl.DataFrame) -> bool:
    """One server with a shorter period has an even pace, and no zigzag in its figures."""
    rate = _MESSAGE.str.split("throughput: ").list.last().str.split(" ").list.first().cast(pl.Float64, strict=False)
    is_uneven = AT.diff().diff().abs() >= 1.5
    is_zigzag = rate.diff().abs() > 3 * rate.diff(2).abs()
    is_too_often = AT - AT.shift(_GAPS) <= _SPAN_S
    signs = ticks.sort(AT, maintain_order=True).select((is_uneven | is_zigzag).filter(is_too_often))
    return signs.to_series().sum() > max(signs.height / 2, _GAPS / 2)
