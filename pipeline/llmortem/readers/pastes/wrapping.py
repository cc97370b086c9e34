"""Joins the lines that a terminal, a chat or a mail program has wrapped.

A terminal cuts at one column, in the middle of a word if need be. The others cut at the last space that fits.
"""

import re
from collections import Counter
from itertools import pairwise

from llmortem.readers.logs.sniff import is_log_line, is_output_line
from llmortem.readers.pastes.lines import Line
from llmortem.readers.pastes.prose import PERSONAL

_WIDTHS = range(60, 400)
_OPEN_FRAME = re.compile(r'(?:^| )File(?: "[^"]*(?:"(?:,(?: line(?: \d+,?(?: in)?)?)?)?)?)?$')
_FULL_FRAME = re.compile(r'File "[^"]+", line \d+, in \S+$')
_COMMON_WORDS = frozenset(
    """a an and are as at be been but by can cannot could do does for from has have if in into is it its may no not
    of on or out please set should than that the there this to try use using was when which while will with you your
    access allocate allocated available cache call capacity check context device error failed file found free gpu
    input invalid larger length less line load max maximum memory model more number process request requested size
    supported tensor token tokens total type value version""".split()  # noqa: SIM905
)


def join_wrapped(lines: list[Line]) -> list[Line]:
    """One block's lines, each whole again."""
    # The sentence that introduces the output was not wrapped with it.
    first = next((at for at, line in enumerate(lines) if is_output_line(line.text)), 0)
    width = max((len(line.text) for line in lines[first:] if " " in line.text.strip()), default=0)
    if len(lines) == 2 and (lone := _lone_glue(*lines)) is not None:
        glues: list[str | None] = [lone]
    elif not _mostly_continue(lines, width):
        glues = [None] * (len(lines) - 1)
    elif column := _terminal_column(lines, width):
        glues = [_terminal_glue(line, following, column) for line, following in pairwise(lines)]
    else:
        glues = [_word_glue(line, following, width) for line, following in pairwise(lines)]
    joined = lines[:1]
    for line, guess in zip(lines[1:], glues, strict=True):
        glue = guess if guess is not None and _can_be_wrapped(joined[-1].text) else None
        if (
            glue is None
            and _OPEN_FRAME.search(joined[-1].text[-400:])
            and re.match(r'"|line |\d+,|in |\w+$', line.text)
        ):
            glue = " "
        if glue is None:
            joined.append(line)
        else:
            joined[-1].text += ("" if joined[-1].text.endswith(" ") else glue) + line.text
            joined[-1].last_number = line.number
    return joined


def _mostly_continue(lines: list[Line], width: int) -> bool:
    """Whether most full lines go on in the next. In text that is not wrapped, a new record follows nearly each."""
    full = [
        following.text
        for line, following in pairwise(lines)
        if following.text and len(line.text) + 1 + len(following.text.split(" ", 1)[0]) > width
    ]
    rests = [text for text in full if not is_output_line(text)]
    return 2 * len(rests) >= len(full) and (len(rests) > 1 or any(text[0].islower() for text in rests))


def _can_be_wrapped(text: str) -> bool:
    """Output, a frame or a command can. Joining prose or a listing to its next line would only hide that line."""
    return (
        is_output_line(text) or text.lstrip().startswith(("File ", "raise ")) or text.startswith("  ") or " --" in text
    )


def _terminal_column(lines: list[Line], width: int) -> int | None:
    """The length at which several different lines stop short, if no line is longer."""
    cut = Counter(
        len(line.text)
        for line, following in {line.text: (line, following) for line, following in pairwise(lines)}.values()
        if len(line.text) >= width and following.text and not _starts_line(line, following)
    )
    return width if width in _WIDTHS and cut[width] >= 2 and not _keeps_words_whole(lines, width) else None


def _keeps_words_whole(lines: list[Line], width: int) -> bool:
    """Whether most breaks come before the last column or after a known word, as wrapping at spaces makes them."""
    breaks = [len(line.text) for line, following in pairwise(lines) if _did_not_fit(line, following, width)]
    last_words = [line.text.rpartition(" ")[2].lower() for line in lines[:-1] if len(line.text) >= width - 1]
    whole_words = sum(word in _COMMON_WORDS or word.endswith(",") for word in last_words)
    return 2 * sum(length < width - 1 for length in breaks) > len(breaks) or 2 * whole_words > len(last_words)


def _starts_line(line: Line, following: Line) -> bool:
    return is_output_line(following.text) or bool(following.indent >= 2 and _FULL_FRAME.search(line.text))


def _terminal_glue(line: Line, following: Line, column: int) -> str | None:
    # Copying may drop a space in the last column.
    if len(line.text) < column - 1 or not following.text:
        return None
    # The rest of a line may look like the start of an error, as after a header that fills the row.
    if is_log_line(following.text) or (_starts_line(line, following) and not is_log_line(line.text)):
        return None
    return " " * (column - min(len(line.text), column))


def _did_not_fit(line: Line, following: Line, width: int) -> bool:
    if not line.text or not following.text or following.indent:
        return False
    is_full = len(line.text) + 1 + len(following.text.split(" ", 1)[0]) > width
    return is_full and not is_output_line(following.text) and not PERSONAL.search(following.text[:400])


def _word_glue(line: Line, following: Line, width: int) -> str | None:
    is_wrapped = width in _WIDTHS and _did_not_fit(line, following, width)
    return " " if is_wrapped and not _FULL_FRAME.search(line.text) else None


def _lone_glue(line: Line, following: Line) -> str | None:
    """With one break, only the letters beside it tell whether it fell inside a word."""
    left, right = re.search(r"[A-Za-z]+$", line.text[-40:]), re.match(r"[a-z]+", following.text)
    if not left or not right or len(line.text) < _WIDTHS.start or is_output_line(following.text):
        return None
    halves = left[0].lower(), right[0]
    return "" if "".join(halves) in _COMMON_WORDS or _COMMON_WORDS.isdisjoint(halves) else " "
