"""Groups the lines of a traceback, or of any message with line breaks, into one record.

vLLM repeats the whole header on each line of a message, so two errors in one second look like one long message, and
processes interleave. Lines are therefore grouped within their own process, and by their text as well as their header.
"""

import polars as pl

from llmortem.catalog.reading import message_pattern
from llmortem.readers.logs.errors import CHAINED, EXCEPTION_LINE, FRAME, GLOG_ERROR, PROCESS_DIED, TRACEBACK
from llmortem.readers.logs.forms import with_own_forms
from llmortem.readers.logs.kinds import KINDS, OPENS_RECORD

# How many lines of other processes may fall between two lines of one record.
REACH_LINES = 64
# An exception's text may hold a compiler's whole output.
_MOST_EXCEPTION_LINES = 200
# Bare output that is never more of the exception before it.
_NEW_OUTPUT = (
    rf"^(?:{GLOG_ERROR}|{PROCESS_DIED}|\[[IW]\d* |[IW]\d{{4}} \d|Process [\w:-]+:$|Exception (?:in thread|ignored)"
    r"|\S+:\d+: \w*Warning: |.*(?:\d%\|| Completed \|)|(?:\(\S+\) )?\S*[$#] |\++ |\S+ .*NCCL (?:INFO|WARN) |[{\[]\x22)"
)
# The later lines of CUDA's, NCCL's and Ray's exceptions, which have neither indent nor header when printed bare.
_MORE_OF_EXCEPTION = (
    r"^(?:nccl[A-Z]\w+: |Last error:|Cuda failure |CUDA kernel errors might|For debugging consider|Compile with `TORCH_"
    r"|Search for `cuda|Device-side assertions|Exception raised from |frame #\d+: |', please check the stack trace"
    r"|==== backtrace \()"
)
_FAILURE_WORDS = r"(?i)error|exception|fail"
_LANE = ("origin", "process")
_MARKED_BY = ("line", "last_line", "text", "head_chars", "has_header", "level", "json_logger", "message", "stamp")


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
    if (~rest["has_header"]).any():
        rest = rest.with_columns(singles_before=is_kept).with_columns(pl.col("singles_before").cum_sum().over(_LANE))
    rest = rest.filter(~is_kept).with_columns(head=pl.col("text").str.head("head_chars"))
    marked = _mark_starts(_indent_frames(rest.sort(*_LANE, "position")))
    records = marked.group_by(pl.col("starts").cum_sum().alias("record")).agg(
        pl.col("position").first(), message.str.join("\n").str.strip_chars("\n"), pl.col("last_line").max()
    )
    records = records.filter(message.str.contains(r"\S")).sort("position")
    firsts = records["position"]
    lines = lines.with_columns(lines[name].scatter(firsts, records[name]) for name in ("message", "last_line"))
    # Records that open alike may go on differently.
    return with_own_forms(lines, firsts).filter(is_kept.scatter(firsts, True))


def _indent_frames(lines: pl.DataFrame) -> pl.DataFrame:
    """Web pages, chats and some log viewers strip the indentation that tells frames from exceptions."""
    message = pl.col("message")
    is_flat_frame = lines["message"].str.contains(f"^ ?{FRAME}")
    if not is_flat_frame.any():
        return lines
    is_source = pl.lit(is_flat_frame).shift(1) & ~message.str.contains(rf"^(?:{EXCEPTION_LINE}|\s\s|$|Traceback )")
    return lines.with_columns(
        message=pl.when(is_flat_frame)
        .then("  " + message.str.strip_chars_start())
        .when(is_source | message.str.contains(r"^ ?~*\^[~^]*$"))
        .then("    " + message.str.strip_chars_start())
        .otherwise(message)
    )


def _mark_starts(lines: pl.DataFrame) -> pl.DataFrame:
    def before(name: str) -> pl.Expr:
        return pl.col(name).shift(1).fill_null(False)

    def latest(condition: pl.Expr) -> pl.Expr:
        return pl.when(condition).then(position).forward_fill()

    message, has_header, position = pl.col("message"), pl.col("has_header"), pl.int_range(pl.len())
    is_near = pl.all_horizontal(pl.col(name).eq_missing(pl.col(name).shift(1)) for name in _LANE) & (
        pl.col("line") - pl.col("last_line").shift(1) <= REACH_LINES
    )
    # A bare traceback has nothing to do with an INFO record before it, nor with anything before that.
    follows_info = (pl.col("singles_before") != pl.col("singles_before").shift(1)) | (
        pl.col("level").shift(1) == "INFO"
    )
    is_uncaught = (~has_header & message.str.starts_with("Traceback") & follows_info).fill_null(False)
    # Where each line of a traceback was logged on its own, their times differ.
    is_inside_traceback = (pl.col("level") == pl.col("level").shift(1)) & (
        message.str.starts_with('  File "')
        | (message.shift(1).str.contains('^(?:  File "|    )') & message.str.contains(f"^(?:{EXCEPTION_LINE}|    )"))
    )
    follows_empty_source_line = (message.shift(1) == "") & message.shift(2).str.starts_with("    ")
    lines = lines.with_columns(
        follows_info=follows_info.fill_null(False),
        # A line can only continue the one before if it repeats that header, or has none.
        may_continue=(
            is_near
            & ~is_uncaught
            & pl.when(has_header)
            .then((pl.col("head") == pl.col("head").shift(1)) | is_inside_traceback.fill_null(False))
            .otherwise(pl.col("json_logger").is_null())
        ).fill_null(False),
        is_indented=message.str.contains(r"^\s+\S"),
        joins_chain=message.str.contains(rf"^\s*$|^{CHAINED}"),
        opens_traceback=message.str.contains(rf"^[\s+|]*{TRACEBACK}"),
        has_traceback=message.str.contains(TRACEBACK),
        is_exception=message.str.contains(f"^{EXCEPTION_LINE}"),
        has_known_kind=message.str.contains(OPENS_RECORD),
        extends_exception=message.str.contains(_MORE_OF_EXCEPTION)
        | (message.shift(1) == "Last error:").fill_null(False),
    ).with_columns(
        is_text=~pl.any_horizontal("is_indented", "joins_chain", "opens_traceback", "extends_exception"),
        # A frame in C++ may quote an empty line.
        follows_frame=pl.col("may_continue")
        & (before("is_indented") | (pl.col("is_exception") & follows_empty_source_line.fill_null(False))),
    )
    # An uncaught exception is printed bare, after whatever its process happened to log last.
    reports_failure = pl.col("level").is_in(["ERROR", "CRITICAL"]).fill_null(message.str.contains(_FAILURE_WORDS))
    lines = lines.with_columns(
        is_heading=pl.col("is_text")
        & has_header
        & (reports_failure | has_header.shift(-1).fill_null(False))
        & (~pl.col("follows_frame") | pl.col("has_known_kind"))
        & (pl.col("opens_traceback") & pl.col("may_continue")).shift(-1).fill_null(False)
    )
    last_words = pl.when(message != "").then(message).forward_fill().shift(1)
    # Ranks that fail together print their first lines together, and a process pool quotes its worker's traceback.
    is_same_failure = last_words.str.contains(rf'^(?:{CHAINED}|{TRACEBACK}|"""$)').fill_null(False)
    # ninja quotes all that a failed compiler printed, such as `Killed`.
    build_failed_at = latest(message.str.starts_with("FAILED: "))
    in_build_output = (position - build_failed_at < REACH_LINES) & (
        build_failed_at > latest(message.str.starts_with("ninja: build stopped")).fill_null(0)
    )
    is_bare_text = pl.col("is_text") & ~has_header & ~in_build_output.fill_null(False)
    is_quoted_exception = pl.col("follows_frame") | last_words.str.ends_with(":").fill_null(False)
    # A traceback's opening may be cut out, or run into another rank's line.
    follows_figures = message.shift(1).str.contains(f"^(?:{KINDS['stats']})|{message_pattern('state_dump')}")
    lines = lines.with_columns(
        starts=~pl.col("may_continue")
        | (message.str.starts_with('  File "') & follows_figures.fill_null(False))
        | pl.col("is_heading")
        | (pl.col("has_known_kind") & pl.col("is_text") & ~(pl.col("is_exception") & pl.col("follows_frame")))
        | (pl.col("opens_traceback") & ~before("is_heading") & ~is_same_failure & ~(before("joins_chain") & has_header))
        | (is_bare_text & (message.str.contains(_NEW_OUTPUT) | (pl.col("is_exception") & ~is_quoted_exception)))
    )
    # A file may begin in the middle of a traceback.
    has_frames = pl.col("has_traceback") | message.str.contains(r'^  File "')
    has_frames |= pl.col("starts") & message.str.starts_with("    ")
    in_traceback = latest(has_frames) >= latest(pl.col("starts"))
    # An exception's later lines are printed with it. NCCL's end with the line after `Last error:`.
    raised_at = latest(has_frames | pl.col("is_exception") | message.str.starts_with("Fatal Python error"))
    is_over = pl.col("follows_info") | (message.shift(2) == "Last error:") | before("has_header")
    is_over |= (pl.col("stamp") - pl.col("stamp").shift(1)).dt.total_seconds() > 2
    in_exception = (
        (raised_at >= latest(pl.col("starts") | is_over.fill_null(False)))
        & (position - raised_at <= _MOST_EXCEPTION_LINES)
        & ~has_header
    )
    # Unindented text belongs to a traceback as its exception, or as more of that exception.
    continues = (in_traceback & (pl.col("follows_frame") | has_header)).fill_null(False) | in_exception.fill_null(False)
    return lines.with_columns(starts=pl.col("starts") | (pl.col("is_text") & ~continues))
