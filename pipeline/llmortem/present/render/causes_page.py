"""Causes in full, as a Markdown page."""

from itertools import groupby

from llmortem.catalog import Cause
from llmortem.present.views.causes import describe


def as_page(causes: list[Cause]) -> str:
    blocks = ["# Causes\n"]
    for family, members in groupby(causes, lambda cause: cause.family):
        blocks.append(f"## {family}\n")
        for cause in members:
            items = "".join(f"- **{item.label}:** {item.text}\n" for item in describe(cause).items)
            blocks.append(f"### {cause.id}\n\n{cause.title}.\n\n{items}")
    return "\n".join(blocks)
