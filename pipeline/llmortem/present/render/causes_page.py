"""The page docs/causes.md."""

from itertools import groupby

from llmortem.catalog import Cause
from llmortem.present.views.causes import describe

_INTRODUCTION = """# Causes

Generated from `pipeline/llmortem/catalog/causes/` by `llmortem causes --format markdown`.
[diagnosis.md](diagnosis.md) tells how findings become incidents.
"""


def as_page(causes: list[Cause]) -> str:
    blocks = [_INTRODUCTION]
    for family, members in groupby(causes, lambda cause: cause.family):
        blocks.append(f"## {family}\n")
        for cause in members:
            items = "".join(f"- **{item.label}:** {item.text}\n" for item in describe(cause).items)
            blocks.append(f"### {cause.id}\n\n{cause.title}.\n\n{items}")
    return "\n".join(blocks)
