"""Whether a single line looks like part of a log."""

import re
from functools import cache

import polars as pl

from llmortem.readers.logs.context import ENGINE_FRAMES
from llmortem.readers.logs.errors import BARE_ERROR_LINE, CHAINED, FRAME, NOT_INSTALLED
from llmortem.readers.logs.headers import ANY_HEADER, header_pattern
from llmortem.readers.logs.kinds import AFTER_UNKNOWN_HEADER, OPENS_RECORD, PYTHON_WARNING
from llmortem.readers.logs.wrappers import MANGLED_COLOUR, PREFIXES, PROCESS_PREFIX

_CHARS = 600
_WRAPPER = re.sub(r"\(\?P<\w+>", "(?:", "|".join(p[1:].replace("(?P<inner>", "(?=") for p in PREFIXES.values()))
_WRAPPERS = rf"(?:{MANGLED_COLOUR})?(?:{_WRAPPER}){{0,4}}"
_LOG_LINE = (
    rf"{_WRAPPERS}(?:{PROCESS_PREFIX}|{ANY_HEADER}|Traceback \(most recent|\[rank\d+\]:|\{{.*\"log\": ?\")"
    r"|\[ *\d+\.\d+\] |[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d \S+ \S+: |\S+ std(?:out|err) [FP] "
    r"|LAST SEEN +TYPE |NAMESPACE +LAST SEEN|Namespace: +\S|(?:Engine \d+: )?Avg prompt "
    rf"|.*\b(?:NVRM: Xid|Out of memory: Kill|OOMKilled|vllm serve: error)|{NOT_INSTALLED}"
)
_ENGINE_LINE = (
    rf"{_WRAPPERS}(?:{PROCESS_PREFIX}|{header_pattern('vllm', 'tensorrt-llm')}|\[[\d :.-]{{19,}} [A-Z]+\d"
    rf"|(?:\[rank\d+\]:)? *(?:{'|'.join(ENGINE_FRAMES.values())}))"
)
_ERROR_LINE = rf"{_WRAPPERS}(?:{BARE_ERROR_LINE}| *{FRAME}|Traceback \(most recent)"
_OPENS_LOG = rf"{_WRAPPERS}(?:Traceback \(most recent|\[[\d :.-]{{19,}}\] server_args=)"
_OTHER_OUTPUT = (
    rf"{_WRAPPERS}(?:{header_pattern('no time')}|{OPENS_RECORD[1:]}|{CHAINED}|\[?[IWEF]\d{{3,4}} \d\d:)"
    rf"|{PYTHON_WARNING}|.*(?:\d%\|| Completed \|)|{AFTER_UNKNOWN_HEADER}"
)
# Every line of an engine's holds one of these, so only such lines are tried one by one.
_ENGINE_HINT = r" pid=\d|\d\d:\d\d:\d\d|Traceback \(most|File \x22"
# These patterns take a while to compile, and an ordinary log does not need them all.
_compiled = cache(re.compile)


def _starts(line: str, pattern: str) -> bool:
    return bool(_compiled(pattern).match(line, 0, _CHARS))


def is_log_line(line: str) -> bool:
    """Whether it has a header or a shape that only logs have."""
    return _starts(line, _LOG_LINE)


def is_engine_line(line: str) -> bool:
    """Whether it comes from an inference engine, as opposed to a client."""
    return _starts(line, _ENGINE_LINE)


def is_error_line(line: str) -> bool:
    """Whether it is part of a traceback, or a failure printed without a header."""
    return _starts(line, _ERROR_LINE)


def is_output_line(line: str) -> bool:
    """Whether a program, rather than a person, began this line."""
    return is_log_line(line) or is_error_line(line) or _starts(line, _OTHER_OUTPUT)


def first_engine_line(lines: pl.DataFrame) -> int | None:
    """The number of the first line at which an engine's output, or a traceback, begins."""
    hinted = lines.filter(pl.col("text").str.contains(_ENGINE_HINT)).select("line", "text").iter_rows()
    return next((n for n, text in hinted if is_engine_line(text) or _starts(text, _OPENS_LOG)), None)
