"""A notice as text that no chat service takes for a mention, a link or markup."""

import re
from collections.abc import Iterator
from dataclasses import replace

from llmortem.present.render.terminal import as_text
from llmortem.present.views.document import Block, Item
from llmortem.text.escaping import one_line

_WORD_JOINER = "\u2060"
# Escaping differs from service to service, and Alertmanager's templates do none. An invisible character breaks up
# @here, <!channel>, <at>, [text](url) and bare links for all of them.
_BREAK_HERE = re.compile(r"(?i)(?<=@)(?=\w)|(?<=<)(?=[!@#/a-z])|(?<=\])(?=\()|(?<=\w:)(?=//)|(?<=\bwww)(?=\.)")
_EMPHASIS = re.compile(r"(?<![\w*~])(\*+|~+|_)(?=[^\s_'\"]).{0,200}?\1(?!\w)|```")
_LOOK_ALIKES = str.maketrans("*~_`", "∗∼＿ˋ")
_LONGEST_TITLE = 240
_SHORT_HEADING = 120
# The longest that a fix and any other line may be, in each try at fitting a message.
_LIMITS = ((1500, 1500), (1500, 400), (600, 200), (400, 120), (400, 0), (240, 0), (140, 0))


def inert(text: str) -> str:
    def without_marks(found: re.Match[str]) -> str:
        mark = found[1] or found[0]
        return re.sub(rf"^{re.escape(mark)}|{re.escape(mark)}$", mark.translate(_LOOK_ALIKES), found[0])

    return _BREAK_HERE.sub(_WORD_JOINER, _EMPHASIS.sub(without_marks, one_line(text)))


def title_of(blocks: list[Block]) -> str:
    return _clipped(inert(blocks[0].heading), _LONGEST_TITLE)


def body_of(blocks: list[Block], link: str | None, most_chars: int, line_end: str = "\n") -> str:
    """All but the title. To fit, the other lines are shortened and then left out before a fix or the link is cut."""
    ending = f"{line_end}Report: {link}" if link else ""
    room = max(most_chars - len(ending), 1)
    for fix_limit, limit in _LIMITS:
        safe = [
            Block(
                _clipped(inert(block.heading), max(limit, _SHORT_HEADING)), list(_fitted(block.items, fix_limit, limit))
            )
            for block in blocks
        ]
        text = re.sub(
            r"\n+" if len(line_end) > 1 else r"\n", line_end, as_text([replace(safe[0], heading=""), *safe[1:]]).strip()
        )
        if len(text) <= room:
            break
    return _clipped(text, room) + ending


def _fitted(items: list[Item], fix_limit: int, limit: int) -> Iterator[Item]:
    for item in items:
        if item.label.split(" ")[0] in ("Fix", "Next", "More"):
            yield _safe(item, fix_limit)
        elif limit:
            yield _safe(item, limit)


def _safe(item: Item, limit: int) -> Item:
    source = inert(item.source.rpartition("/")[2])
    return Item(_clipped(inert(item.text[: 2 * limit]), limit), item.label, source)


def _clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
