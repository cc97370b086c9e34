"""Whether a single line looks like part of a log. These run on a file's first lines and on pastes, never in bulk."""

import re
from functools import cache

from llmortem.readers.logs.context import ENGINE_FRAMES
from llmortem.readers.logs.errors import BARE_ERROR_LINE, CHAINED, FRAME, NOT_INSTALLED
from llmortem.readers.logs.headers import ANY_HEADER, header_pattern
from llmortem.readers.logs.kinds import AFTER_UNKNOWN_HEADER, OPENS_RECORD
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
_OTHER_OUTPUT = (
    rf"{_WRAPPERS}(?:{header_pattern('no time')}|{OPENS_RECORD[1:]}|{CHAINED}|\[?[IWEF]\d{{3,4}} \d\d:)"
    rf"|.*(?:\d%\|| Completed \|)|{AFTER_UNKNOWN_HEADER}"
)
_INSTALLER_LINE = (
    rf"{_WRAPPERS} *(?:Requirement already satisfied|Collecting |Downloading |Using cached |Installing collected "
    r"|Building wheel|(?:Get|Hit):\d+ |Unpacking |Setting up |Selecting previously |Preparing to unpack "
    r"|[+-] [\w.-]+==)"
)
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


def is_installer_line(line: str) -> bool:
    """Whether pip, uv or apt printed it."""
    return _starts(line, _INSTALLER_LINE)
