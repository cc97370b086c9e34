"""Groups the lines of a traceback, or of any message with line breaks, into one record.

vLLM repeats the whole header on each line of a message, so two errors in one second look like one long message, and
processes interleave. Lines are therefore grouped within their own process, and by their text as well as their header.
"""

import polars as pl

from llmortem.readers.logs.kinds import OPENS_RECORD

# How many lines of other processes may fall between two lines of one record.
REACH_LINES = 64
TRACEBACK = r"(?:Exception Group )?Traceback \(most recent call last\):\s*$"
_CHAINED = r"^(?:During handling of the above|The above exception was)"
# The later lines of CUDA's, NCCL's and Ray's exceptions, which have neither indent nor header when printed bare.
_MORE_OF_EXCEPTION = (
    r"^(?:nccl[A-Z]\w+: |Last error:|Cuda failure |CUDA kernel errors might|For debugging consider|Compile with `TORCH_"
    r"|Search for `cuda|Device-side assertions|Exception raised from |frame #\d+: |', please check the stack trace)"
)
_FAILURE_WORDS = r"(?i)error|exception|fail"
_LANE = ("origin", "process")
_MARKED_BY = ("line", "last_line", "head", "has_header", "level", "json_logger", "message")


def group_records(lines: pl.DataFrame) -> pl.DataFrame:
    """One row per record, in the order of their first lines, with `last_line` and the whole `message`."""
    message = pl.col("message")
    is_unindented = message >= "!"
    is_plain_info = ((pl.col("level") == "INFO") | (pl.col("level") == "DEBUG")) & is_unindented & pl.col("has_header")
    is_single = lines.select(is_plain_info.fill_null(False) | message.str.starts_with("Failed to advance FSM"))
    is_kept = is_single.to_series()
    if is_kept.all():
        return lines
    rest = lines.select(*_LANE, *_MARKED_BY, singles_before=0).with_row_index("position")
    if rest["message"].filter(~is_kept).str.starts_with("Traceback").any():
        rest = rest.with_columns(singles_before=is_kept).with_columns(pl.col("singles_before").cum_sum().over(_LANE))
    rest = rest.filter(~is_kept)
    marked = _mark_starts(rest.sort(*_LANE, "position"))
    records = marked.group_by(pl.col("starts").cum_sum().alias("record")).agg(
        pl.col("position").first(), message.str.join("\n").str.strip_chars("\n"), pl.col("last_line").max()
    )
    records = records.filter(message.str.contains(r"\S")).sort("position")
    firsts = records["position"]
    lines = lines.with_columns(lines[name].scatter(firsts, records[name]) for name in ("message", "last_line"))
    return lines.filter(is_kept.scatter(firsts, True))


def _mark_starts(lines: pl.DataFrame) -> pl.DataFrame:
    def before(name: str) -> pl.Expr:
        return pl.col(name).shift(1).fill_null(False)

    message, has_header = pl.col("message"), pl.col("has_header")
    is_near = pl.all_horizontal(pl.col(name).eq_missing(pl.col(name).shift(1)) for name in _LANE) & (
        pl.col("line") - pl.col("last_line").shift(1) <= REACH_LINES
    )
    # A bare traceback has nothing to do with an INFO record before it, nor with anything before that.
    follows_info = (pl.col("singles_before") != pl.col("singles_before").shift(1)) | (
        pl.col("level").shift(1) == "INFO"
    )
    is_uncaught = (~has_header & message.str.starts_with("Traceback") & follows_info).fill_null(False)
    lines = lines.with_columns(
        # A line can only continue the one before if it repeats that header, or has none.
        may_continue=(
            is_near
            & ~is_uncaught
            & pl.when(has_header)
            .then(pl.col("head") == pl.col("head").shift(1))
            .otherwise(pl.col("json_logger").is_null())
        ).fill_null(False),
        is_indented=message.str.contains(r"^\s+\S"),
        joins_chain=message.str.contains(rf"^\s*$|{_CHAINED}"),
        opens_traceback=message.str.contains(rf"^[\s+|]*{TRACEBACK}"),
        has_traceback=message.str.contains(TRACEBACK),
        has_known_kind=message.str.contains(OPENS_RECORD),
        extends_exception=message.str.contains(_MORE_OF_EXCEPTION)
        | (message.shift(1) == "Last error:").fill_null(False),
    ).with_columns(
        is_text=~pl.any_horizontal("is_indented", "joins_chain", "opens_traceback", "extends_exception"),
        follows_frame=pl.col("may_continue") & before("is_indented"),
    )
    # An uncaught exception is printed bare, after whatever its process happened to log last.
    reports_failure = pl.col("level").is_in(["ERROR", "CRITICAL"]).fill_null(message.str.contains(_FAILURE_WORDS))
    lines = lines.with_columns(
        is_heading=pl.col("is_text")
        & has_header
        & (reports_failure | has_header.shift(-1).fill_null(False))
        & ~pl.col("follows_frame")
        & (pl.col("opens_traceback") & pl.col("may_continue")).shift(-1).fill_null(False)
    ).with_columns(
        starts=~pl.col("may_continue")
        | pl.col("is_heading")
        | (pl.col("has_known_kind") & pl.col("is_text"))
        | (pl.col("opens_traceback") & ~before("is_heading") & ~before("joins_chain"))
    )
    # Unindented text belongs to a traceback as its exception, or as more of that exception under the same header.
    position = pl.int_range(pl.len())
    # A file may begin in the middle of one.
    has_frames = pl.col("has_traceback") | (pl.col("starts") & message.str.contains(r'^(?: {4}|  File ")'))
    in_traceback = pl.when(has_frames).then(position).forward_fill() >= pl.when("starts").then(position).forward_fill()
    continues = in_traceback.fill_null(False) & (pl.col("follows_frame") | has_header)
    return lines.with_columns(starts=pl.col("starts") | (pl.col("is_text") & ~continues))
