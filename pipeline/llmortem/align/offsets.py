"""How far each time that was written without a zone is from UTC."""

from collections import Counter
from dataclasses import dataclass, field

import polars as pl

from llmortem.align.clock_changes import CLOCK_CHANGE_MONTHS, IS_FLOATING
from llmortem.align.curves import HOUR_US, MINUTE_US, Curve
from llmortem.align.id_matches import LAG
from llmortem.align.settled import RECENT_US
from llmortem.align.streams import Stream

QUARTER_US = 15 * MINUTE_US
_FURTHEST_WEST, _FURTHEST_EAST = -12 * 60, 14 * 60
# Whole hours first, and the nearer zones among them: that settles ties.
_OFFSET_MINUTES = sorted(
    range(_FURTHEST_WEST, _FURTHEST_EAST + 1, 15), key=lambda m: (m % 60 != 0, m % 30 != 0, abs(m))
)
# A log line comes after its request's start, or a little before it where the two machines' clocks differ.
_SKEW_US = 2 * MINUTE_US
_LEAST_CORRELATION, _LEAD = 0.8, 0.05
_START_LAG_US = (-5_000_000, 3 * MINUTE_US)
_SLACK_US = 5 * MINUTE_US
_WALL = {edge: pl.col(edge) + pl.col("year_shift") for edge in ("hour", "first_at", "last_at")}
_GAP = _WALL["first_at"] - _WALL["last_at"].cum_max().shift()


@dataclass
class Reference:
    """What is already on UTC for one server."""

    parts: list[pl.DataFrame] = field(default_factory=list)
    """Segments with their whole `shift_us`."""
    process_starts: list[int] = field(default_factory=list)
    known_offset: tuple[int, str] | None = None
    """The offset of the server's log, which its other files probably share."""


@dataclass
class _Era:
    """A stretch of a stream in which its clock was not changed."""

    number: int
    step_us: int
    """By how much the clock was seen to change at its start."""
    first: int
    last: int
    is_second_pass: bool
    lags: list[int]
    """How much later it wrote each request than another source did."""
    offset: int | None = None
    basis: str = "assumed_utc"


def by_zone(segments: pl.DataFrame, zone: str) -> pl.DataFrame:
    """`segment`, `offset_us` and `clock_basis` of the floating segments, for a zone that a setting names."""
    # A file that leaves the repeated hour without having stepped back began in its second pass.
    is_late = pl.col("is_second_pass") | pl.col("ends_its_hour")
    which = pl.when(is_late).then(pl.lit("latest")).otherwise(pl.lit("earliest"))

    def offset_at(wall: pl.Expr) -> pl.Expr:
        local = wall.cast(pl.Datetime("us")).dt.replace_time_zone(zone, ambiguous=which, non_existent="null")
        return wall - local.dt.epoch("us")

    # An hour that spring skips takes the offset of the hour before it.
    offset = pl.coalesce(offset_at(_WALL["hour"]), offset_at(_WALL["hour"] - HOUR_US))
    return segments.filter(IS_FLOATING).select("segment", offset_us=offset, clock_basis=pl.lit("setting"))


def carried_on(segments: pl.DataFrame) -> pl.DataFrame:
    """The same with `stream` and `is_new`, for settled streams whose clock cannot have changed lately."""
    floating = segments.filter(IS_FLOATING, "is_settled")
    is_recent = _WALL["hour"] >= (_WALL["hour"].filter(~pl.col("is_new")).max() - RECENT_US).over("stream")
    may_have_changed = pl.col("is_second_pass") | _may_have_jumped()
    ordered = floating.sort("stream", _WALL["first_at"]).with_columns(recent=is_recent)
    is_unsure = (may_have_changed & pl.col("recent")).any() & pl.col("is_new").any()
    offset, basis = (pl.col(name).forward_fill().over("stream") for name in ("was_offset_us", "was_clock_basis"))
    carried = ordered.filter(~is_unsure.over("stream")).select(
        "segment", "stream", "is_new", offset_us=offset, clock_basis=basis
    )
    return carried.filter(pl.col("offset_us").is_not_null().all().over("stream"))


def by_matching(stream: Stream, reference: Reference) -> pl.DataFrame:
    """The same, from the other sources."""
    segments, eras = _eras(stream.detailed_segments.filter(IS_FLOATING))
    others = pl.concat(reference.parts) if reference.parts else None
    curves: dict[str, Curve] = {}
    for era in eras:
        era.offset, era.basis = _from_ids(era), "request_ids"
        if era.offset is None and others is not None:
            curves = curves or {name: Curve.of(others, name, "shift_us") for name in ("load", "traffic")}
            era.offset, era.basis = _from_curves(era, segments, curves), "curves"
        if era.offset is None:
            is_second, launch = era.is_second_pass, stream.launch
            # Both passes of the repeated hour have the same times, and a start belongs to one.
            own = (at for at in launch.starts if era.first <= at <= era.last)
            starts = [at for at in own if (at in launch.second_pass_starts) == is_second or _is_by_day(at)]
            era.offset, era.basis = _from_starts(starts, reference.process_starts), "process_start"
    anchor = next((n for n, era in enumerate(eras) if era.offset is not None), None)
    if anchor is None:
        anchor = 0
        eras[0].offset, eras[0].basis = _from_overlap(stream, others, reference.known_offset)
    for n in (*range(anchor + 1, len(eras)), *range(anchor - 1, -1, -1)):
        if eras[n].offset is None:
            known = eras[n - 1] if n > anchor else eras[n + 1]
            step = eras[n].step_us if n > anchor else -known.step_us
            eras[n].offset, eras[n].basis = (known.offset or 0) + step, known.basis
    return segments.select(
        "segment",
        offset_us=pl.col("era").replace_strict({era.number: era.offset for era in eras}, return_dtype=pl.Int64),
        clock_basis=pl.col("era").replace_strict({era.number: era.basis for era in eras}),
    )


def _eras(segments: pl.DataFrame) -> tuple[pl.DataFrame, list[_Era]]:
    """The segments in order, with their `era`; and the eras.

    A clock may have changed where it ran backwards, or where a night of spring or autumn lacks an hour.
    """
    # The first pass of a repeated hour comes before the second, and both before the hours after them.
    ordered = segments.sort(_WALL["hour"], "is_second_pass", _WALL["first_at"])
    second_night = pl.when("is_second_pass").then((_WALL["hour"] + HOUR_US) // (24 * HOUR_US))
    went_back = second_night.is_not_null() & second_night.is_first_distinct()
    # A log that was written right up to both edges of the missing hour was not silent in it.
    leapt = _may_have_jumped() & (_GAP < HOUR_US + MINUTE_US)
    step_us = HOUR_US * (leapt.cast(pl.Int64) - went_back.cast(pl.Int64))
    ordered = ordered.with_columns(step_us=step_us, era=(went_back | _may_have_jumped()).cum_sum())
    eras = ordered.group_by("era", maintain_order=True).agg(
        pl.first("step_us"),
        _WALL["first_at"].min(),
        _WALL["last_at"].max(),
        pl.first("is_second_pass"),
        LAG.drop_nulls(),
    )
    return ordered, [_Era(*row) for row in eras.iter_rows()]


def _may_have_jumped() -> pl.Expr:
    """For segments in the order of their times."""
    moment = _WALL["hour"].cast(pl.Datetime("us"))
    spans_a_night = (moment.dt.hour().cast(pl.Int64) - 4) * HOUR_US < _GAP
    return ((_GAP >= HOUR_US) & spans_a_night & moment.dt.month().is_in(CLOCK_CHANGE_MONTHS)).fill_null(False)


def _from_ids(era: _Era) -> int | None:
    votes = Counter((lag + _SKEW_US) // QUARTER_US * QUARTER_US for lag in era.lags)
    return max(votes, key=lambda offset: (votes[offset], -offset)) if votes else None


def _from_curves(era: _Era, segments: pl.DataFrame, others: dict[str, Curve]) -> int | None:
    first, last = era.first // MINUTE_US, era.last // MINUTE_US
    # A long log has many eras, and most lie further from the other sources than any zone could explain.
    reach = _FURTHEST_EAST + 1
    pairs = [
        (Curve.of(segments.filter(era=era.number), name, "year_shift"), other)
        for name, other in others.items()
        if ((first - reach <= other.minutes) & (other.minutes <= last + reach)).any()
    ]
    pairs = [(curve, other) for curve, other in pairs if len(curve.minutes)]
    if not pairs:
        return None
    ranked = sorted(
        ((max(curve.correlation(other, lag) for curve, other in pairs), lag) for lag in _OFFSET_MINUTES),
        key=lambda pair: -pair[0],
    )
    (best, lag), (second, _) = ranked[:2]
    # Load that changes slowly looks alike a quarter of an hour later too, so the lead counts against what is left.
    is_clear = best >= _LEAST_CORRELATION and best - second >= min(_LEAD, (1 - best) / 2 + 1e-6)
    return lag * MINUTE_US if is_clear else None


def _is_by_day(wall_us: int) -> bool:
    return 4 <= wall_us // HOUR_US % 24 < 23


def _from_starts(starts: list[int], process_starts: list[int]) -> int | None:
    lags = (start - process for start in starts[:50] for process in process_starts[:50])
    fits = {
        offset
        for lag in lags
        if lag - (offset := (lag - _START_LAG_US[0]) // QUARTER_US * QUARTER_US) <= _START_LAG_US[1]
        and _FURTHEST_WEST * MINUTE_US <= offset <= _FURTHEST_EAST * MINUTE_US
    }
    return fits.pop() if len(fits) == 1 else None


def _from_overlap(stream: Stream, others: pl.DataFrame | None, known: tuple[int, str] | None) -> tuple[int, str]:
    usual = known or (0, "assumed_utc")
    if others is None or stream.span is None:
        return usual
    (first, last), shift = stream.span, pl.col("shift_us")
    begin, end = others.select((pl.col("first_at") + shift).min(), (pl.col("last_at") + shift).max()).row(0)

    def shared(offset: int) -> int:
        overlap: int = min(last - offset, end) - max(first - offset, begin)
        return overlap

    if shared(usual[0]) >= -_SLACK_US:
        return usual
    offsets = [
        minutes * MINUTE_US
        for minutes in _OFFSET_MINUTES
        if minutes % 30 == 0 and shared(minutes * MINUTE_US) >= -_SLACK_US
    ]
    if not offsets:
        return usual
    most = max(map(shared, offsets))
    return next(offset for offset in offsets if shared(offset) >= most - _SLACK_US // 5), "overlap"
