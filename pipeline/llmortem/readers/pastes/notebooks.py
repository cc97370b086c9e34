"""Tracebacks as IPython, rich and pytest draw them or a person abridges them, rewritten as Python prints them."""

import re

from llmortem.readers.logs.errors import EXCEPTION_LINE, FRAME
from llmortem.readers.pastes.lines import Line

_OPENING = r"^(?:\w+ +|╭─+ )Traceback \(most recent call last\)(?: ─+╮)?\s*$"
SIGNS = rf"{_OPENING}|^E {{3,}}{EXCEPTION_LINE}"
_LINK = re.compile(r"\[([^\[\]]*)\]\([^()\s]*\)")
_FRAME = re.compile(r"(?:│ )?(?:File )?([^\s:]+\.py)(?::(\d+),?)? in (?:[\w<>]+\.)*([\w<>]+)")
_CURRENT_SOURCE = re.compile(r"(?:-+> *|│ ❱ +)\d+[ │]*([^│]*)")
_ABRIDGED_FRAME = re.compile(
    r"""\s*(?:File |at |-> |→ )?"?([^\s":]+\.py)"?(?:(?::|,? line )(\d+))?"""
    r"""(?:[,:]?\s+(?:in )?(?:\w+\.)*([\w<>]+))?\s*$"""
)
_MOST_LINES_TO_EXCEPTION = 4


def restore_abridged_frames(lines: list[Line]) -> None:
    """A line such as `scheduler.py:915 in schedule` is a frame, if a frame or an exception follows it closely."""
    reach = 0
    for line in reversed(lines):
        if re.match(rf"\s*(?:{EXCEPTION_LINE}|{FRAME})", line.text):
            reach = _MOST_LINES_TO_EXCEPTION
        elif reach > 0 and line.block % 2 and (frame := _ABRIDGED_FRAME.match(line.text[:400])):
            line.text = f'  File "{frame[1]}", line {frame[2] or 0}, in {frame[3] or "?"}'
            reach = _MOST_LINES_TO_EXCEPTION
        else:
            reach -= 1


def rewrite_drawn_tracebacks(lines: list[Line]) -> list[Line]:
    kept: list[Line] = []
    is_inside = False
    for line in lines:
        text = line.text
        if re.match(_OPENING, text):
            line.text, is_inside = "Traceback (most recent call last):", True
        elif re.match(r"E {3,}\S", text):
            line.text = text[1:].lstrip()
        elif is_inside and re.match(EXCEPTION_LINE, text):
            is_inside = False
        elif is_inside:
            text = _LINK.sub(r"\1", text[:2000])
            if frame := _FRAME.match(text):
                line.text = f'  File "{frame[1]}", line {frame[2] or 0}, in {frame[3]}'
            elif (source := _CURRENT_SOURCE.match(text)) and kept[-1].text.startswith("  File"):
                line.text = f"    {source[1].strip()}"
            else:
                continue
        kept.append(line)
    return kept
