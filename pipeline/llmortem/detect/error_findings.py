"""Turns a day's errors and warnings into findings. polars cuts a flood down to one message of each kind per 10 s."""

from datetime import timedelta

import polars as pl
import polars.selectors as cs

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.described import QUOTED
from llmortem.catalog.matcher import Matcher, SeenError
from llmortem.catalog.reading import message_pattern, milestones
from llmortem.detect.errors import CUT_OFF, ErrorMeaning, LogError, matcher_for, meaning_of
from llmortem.detect.failed_steps import DUMP, describe_step
from llmortem.detect.run import is_near, with_runs
from llmortem.settings import Settings

_KIND, _AT, _MESSAGE = pl.col("kind"), pl.col("logged_at"), pl.col("message")
_READY, _ENDED, _END_REASON = pl.col("run_ready_at"), pl.col("run_ended_at"), pl.col("run_end_reason")
_RUN_COLUMNS = ("started_at", "ready_at", "ended_at", "end_reason", "is_start_seen", "end_path", "end_line", "launch")
_WHERE_LOGGED = ("server", "path", "line", "end_path", "end_line")
_IS_QUOTED = pl.col("logger").eq_missing(QUOTED).alias("is_quoted")
_FIGURES = ("weights_gib", "step")
_MEANING = dict.fromkeys(ErrorMeaning._fields, pl.String) | {"needs_support": pl.Boolean}
_TEARDOWN = timedelta(minutes=2)
_END_OF_SCRIPT = timedelta(seconds=60)
# An exception that nothing catches is printed bare, a moment before the other processes notice.
_BEFORE_NOTICED = timedelta(seconds=3)
_AFTER_DUMP = timedelta(seconds=10)
_WEIGHTS_SIZE = r"^(?:Model loading took|Loading model weights took|Load weight end.* mem usage=) ?(\d+\.?\d*) ?Gi?B"
# Any longer, and it is a piece of a log, in which a warning may be there by chance.
_MOST_SINGLED_OUT = 12
# So many are read into memory at once. More are streamed.
_FEW_RECORDS = 20_000
# The host's lines differ in little but their numbers, such as an Xid.
_SHAPE = pl.when(_KIND == "host").then(_MESSAGE).otherwise(_MESSAGE.str.replace_all(r"[\w-]*\d[\w-]*", "#")).hash()


def error_findings(events: pl.LazyFrame, runs: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """One row per second and kind of error, with its `ErrorMeaning`."""
    matcher = matcher_for(settings)
    runs = runs.with_columns(launch=pl.struct(~cs.datetime() - cs.by_name(_WHERE_LOGGED)).hash())
    records = with_runs(_records(events, matcher, settings).lazy(), runs, "logged_at", *_RUN_COLUMNS).collect()
    script_ends = records.filter(_says("script_is_done"))
    is_exit = _says("exit_seen_as_death") & is_near(records, script_ends, "logged_at", _END_OF_SCRIPT)
    records, is_teardown = _with_last_stop(records.filter(~is_exit), events), _is_teardown()
    dropped = records.filter(is_teardown, _says("drops_requests")).with_columns(
        cause=pl.lit(CAUSES.blamed_for("dropped")),
        symptom=pl.lit("dropped"),
        confidence=pl.lit("suspected"),
        needs_support=True,
        statement=_MESSAGE.str.extract(r"[^\n]{0,300}", 0),
    )
    errors = _with_last_phase(_with_stage(records.filter(~is_teardown)), events)
    errors = _with_singled_out(_with_figures(errors, events), events)
    return pl.concat([_with_meanings(errors, runs, matcher), dropped], how="diagonal_relaxed").drop("message")


def _says(*names: str) -> pl.Expr:
    return _MESSAGE.str.contains(message_pattern(*names))


def _records(events: pl.LazyFrame, matcher: Matcher, settings: Settings) -> pl.DataFrame:
    """The records that could mean something, counted by the second. Like ones in 10 s share the first's message."""
    may_match = (
        pl.when((_KIND == "warning") | ((_KIND == "other") & pl.col("level").is_null()))
        .then(_MESSAGE)
        .str.contains_any(matcher.telling_words, ascii_case_insensitive=True)
    )
    is_failure = _KIND.is_in(["error", "engine_death", "host", "request_failed"])
    is_telling = pl.lit(bool(settings.signatures)) | may_match | _says("script_is_done", "drops_requests")
    candidates = events.filter(is_failure | _KIND.is_in(["warning", "other"]))
    if candidates.select("kind").head(_FEW_RECORDS + 1).collect().height <= _FEW_RECORDS:
        # Otherwise the patterns are compiled for each piece of each file, and run on every access line too.
        candidates = candidates.collect().rechunk().lazy()
    wanted = candidates.filter((is_failure | is_telling) & ~_says("state_dump"))
    counted = (
        wanted.group_by("server", "logged_at", "is_dated", "path", "kind", "level", _IS_QUOTED, shape=_SHAPE)
        .agg(pl.col("line").min(), repeats=pl.col("repeats").fill_null(1).sum())
        .collect(engine="streaming")
        .sort("logged_at", "path", "line")
    )
    alike = ("server", "path", "kind", "level", "shape", _AT.dt.truncate("10s"))
    counted = counted.with_columns(first_line=pl.col("line").first().over(*alike))
    messages = (
        (candidates if counted.height else candidates.clear())
        .join(counted.lazy().select("path", line="first_line"), on=["path", "line"], how="semi")
        .select("path", "message", first_line="line", shape=_SHAPE)
        .collect(engine="streaming")
        .sort("message")
        .unique(["path", "first_line", "shape"], keep="first")
    )
    return counted.join(messages, on=["path", "first_line", "shape"], nulls_equal=True, maintain_order="left")


def _with_last_stop(records: pl.DataFrame, events: pl.LazyFrame) -> pl.DataFrame:
    """Add `stopped_at`, where the server was told to stop shortly before."""
    stops = events.filter(_KIND == "shutdown").select("server", stopped_at="logged_at").sort("stopped_at").collect()
    return records.join_asof(
        stops, left_on="logged_at", right_on="stopped_at", by="server", tolerance=_TEARDOWN,
        allow_exact_matches=False, check_sortedness=False,
    )  # fmt: skip


def _is_teardown() -> pl.Expr:
    """Whether a record follows an orderly stop, and so is no fault."""
    is_after_stop = (_END_REASON == "shutdown") & (_AT - _ENDED).is_between(timedelta(0), _TEARDOWN)
    # Lines of one second, or without times, are told apart by their order.
    is_earlier_line = (pl.col("path") == pl.col("run_end_path")) & (pl.col("line") < pl.col("run_end_line"))
    # A supervisor's own line about the stop may be the only one before the engine's errors.
    was_told_to_stop = (pl.col("stopped_at") > pl.max_horizontal("run_started_at", _READY)) & _says("engine_is_gone")
    # The kubelet evicts with SIGTERM, so the stop follows from the eviction.
    is_after_stop &= ~pl.col("message").str.starts_with("Warning Evicted")
    return ((is_after_stop & ~is_earlier_line.fill_null(False)) | was_told_to_stop).fill_null(False)


def _with_stage(records: pl.DataFrame) -> pl.DataFrame:
    is_before_ready = (pl.col("run_is_start_seen") & (_READY > _AT).fill_null(True)).fill_null(False)
    # Where a sentence stands in a report says nothing of when its error came.
    is_logged = ~pl.col("is_quoted")
    is_before_ready &= is_logged
    is_death = _KIND == "engine_death"
    is_last_error = (_KIND == "error") & (
        ((_END_REASON == "startup_failure") & (_ENDED - _AT <= _TEARDOWN))
        | ((_END_REASON == "crash") & (_ENDED - _AT).is_between(timedelta(0), _BEFORE_NOTICED))
    )
    return records.with_columns(
        stage=pl.when(is_before_ready | (is_death & _says("start_failed")))
        .then(pl.lit("starting"))
        .when(_READY.is_not_null() & is_logged)
        .then(pl.lit("serving")),
        came_up=is_before_ready & _READY.is_not_null(),
        is_fatal=(is_death | is_last_error).fill_null(False),
    )


def phase_starts(events: pl.LazyFrame) -> pl.DataFrame:
    """When each server reached a milestone of a start, and the `last_phase` that it began."""
    phase = pl.coalesce(pl.when(_MESSAGE.str.contains(text)).then(pl.lit(name)) for name, text in milestones().items())
    reached = events.filter(_KIND.is_in(["other", "setup"]), _MESSAGE.str.contains("|".join(milestones().values())))
    return reached.sort("logged_at", "line").select("server", phase_at="logged_at", last_phase=phase).collect()


def _with_last_phase(records: pl.DataFrame, events: pl.LazyFrame) -> pl.DataFrame:
    # An excerpt may show a start's milestones without its first line.
    is_starting = (pl.col("stage") == "starting").fill_null(~pl.col("is_quoted")) & ~pl.col("came_up")
    phases = phase_starts(events if records.select(is_starting.any()).item() else events.clear())
    return records.join_asof(
        phases, left_on="logged_at", right_on="phase_at", by="server", check_sortedness=False
    ).with_columns(
        last_phase=pl.when(is_starting & (pl.col("phase_at") >= pl.col("run_started_at"))).then("last_phase")
    )


def _with_figures(records: pl.DataFrame, events: pl.LazyFrame) -> pl.DataFrame:
    """Add what the log says before a fatal error: `weights_gib` of its start, and the `step` that failed."""
    is_wanted = (_KIND == "engine_death") | pl.col("is_fatal")
    events = events if records.select(is_wanted.any()).item() else events.clear()
    lines = events.filter(_KIND.is_in(["other", "error"]), _MESSAGE.str.contains(f"{_WEIGHTS_SIZE}|^{DUMP}"))
    said = lines.select("server", "message", said_at="logged_at").sort("said_at").collect()
    is_dump = _MESSAGE.str.starts_with(DUMP)
    weights = said.filter(~is_dump).select("server", "said_at", weights_gib=_MESSAGE.str.extract(_WEIGHTS_SIZE))
    dumps = said.filter(is_dump)
    steps = dumps.select("server", "said_at", step=pl.Series(map(describe_step, dumps["message"]), dtype=pl.String))
    for figures, reach in ((steps, _AFTER_DUMP), (weights, None)):
        records = records.join_asof(
            figures, left_on="logged_at", right_on="said_at", by="server", tolerance=reach, check_sortedness=False
        )
        name = figures.columns[-1]
        is_this_run = pl.col("said_at") >= pl.col("run_started_at")
        records = records.with_columns(pl.when(is_wanted & is_this_run).then(name).alias(name)).drop("said_at")
    return records


def _with_singled_out(records: pl.DataFrame, events: pl.LazyFrame) -> pl.DataFrame:
    is_candidate = pl.col("stage").is_null() & _KIND.is_in(["warning", "other"])
    servers = records.filter(is_candidate)["server"].unique()
    is_few = (pl.len() <= _MOST_SINGLED_OUT) & ~_KIND.is_in(["error", "engine_death"]).any()
    theirs = events.filter(pl.col("server").is_in(servers.implode())) if servers.len() else events.clear()
    few = theirs.group_by("server").agg(is_few=is_few).filter("is_few").collect()
    return records.with_columns(is_singled_out=is_candidate & pl.col("server").is_in(few["server"].implode()))


def _with_meanings(records: pl.DataFrame, runs: pl.DataFrame, matcher: Matcher) -> pl.DataFrame:
    """A message is matched once for all the starts that had the same version and settings, as in a crash loop."""
    launches = {row["launch"]: Run(row) for row in runs.unique("launch").iter_rows(named=True)}
    keys = ["message", "kind", "level", "stage", "last_phase", "is_fatal", "came_up", "is_singled_out", "run_launch"]
    keys += _FIGURES
    literals = _MESSAGE.str.to_lowercase().str.extract_many(matcher.literals, overlapping=True).list.unique()
    distinct = records.select(keys).unique().with_columns(literals=literals)
    meanings = []
    for row in distinct.iter_rows(named=True):
        run = launches.get(row["run_launch"]) or Run()
        figures = {name: row[name] for name in _FIGURES}
        seen = SeenError(
            row["message"], run, row["stage"], row["last_phase"], row["is_fatal"], row["kind"] == "error", figures
        )
        has_level = row["level"] is not None
        error = LogError(seen, row["kind"], has_level, row["came_up"], row["literals"], bool(row["is_singled_out"]))
        meanings.append(meaning_of(error, matcher) or (None,) * len(_MEANING))
    meant = distinct.hstack(pl.DataFrame(meanings, schema=_MEANING, orient="row")).drop_nulls("symptom")
    is_hearsay = pl.col("is_quoted") & (pl.col("confidence") == "confirmed")
    # A run dies once, so a traceback that is cut off adds nothing to another account of its end.
    is_cut_off = pl.col("rule").str.ends_with(f".{CUT_OFF}").fill_null(False)
    tells_end = pl.col("symptom").is_in(["fault", "loss", "exception"]) | pl.col("is_quoted")
    tells_end &= ~pl.col("needs_support") & ~is_cut_off
    return records.join(meant.drop("literals"), on=keys, nulls_equal=True, maintain_order="left").with_columns(
        needs_support=pl.col("needs_support") | (is_cut_off & tells_end.any().over("server", "run_started_at")),
        confidence=pl.when(is_hearsay).then(pl.lit("likely")).otherwise("confidence"),
    )
