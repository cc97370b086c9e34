"""Quicker forms of patterns, for polars to pick out the few texts that the exact pattern must see."""

import re

_WIDER = {r"\w": "[[:word:][:^ascii:]]", r"\d": "[0-9[:^ascii:]]"}


def widened(pattern: str) -> str:
    r"""A pattern that matches all that this one does, since its `\w` and `\d` take any character outside ASCII.

    Unicode's classes have hundreds of ranges. polars compiles them again for each use, thread and query, which takes
    longer than searching a small log. They must not stand in a negated set, where a wider class would match less.
    """
    if re.search(r"\[\^(?:[^\]\\]|\\[^wd])*\\[wd]", pattern):
        raise ValueError(f"A negated set cannot be widened: {pattern}")
    return re.sub(r"\\.", lambda escape: _WIDER.get(escape[0], escape[0]), pattern)
