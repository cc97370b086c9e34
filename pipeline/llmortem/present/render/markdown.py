"""Blocks of text as Markdown. Nothing in them is ever taken for markup."""

import re

from llmortem.present.views.document import Block
from llmortem.text.escaping import markdown_block, markdown_text, plain


def as_markdown(blocks: list[Block]) -> str:
    """Files are named without their folders, which a public bug report has no use for."""
    parts = []
    for number, block in enumerate(blocks):
        lines = []
        for item in block.items:
            label = "" if item.label in ("-", "") else f"**{markdown_text(item.label)}** "
            source = item.source if item.kind == "link" else markdown_text(item.source.rpartition("/")[2])
            line = f"- {label}{_inline(item.text)}" + (f" ({source})" if source else "")
            lines.append(f"\n{markdown_block(item.text)}\n" if item.kind == "verbatim" else line)
        parts.append(f"{'##' if number else '#'} {_inline(block.heading)}\n\n" + "\n".join(lines))
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _inline(text: str) -> str:
    """Short spans of code stay code, where nothing is markup anyway."""
    pieces = re.split(r"(`[^`\n]{1,80}`)", " ".join(plain(text).split()))
    return "".join(
        piece
        if n % 2
        else " " * piece.startswith(" ") + markdown_text(piece) + " " * (piece.endswith(" ") and piece != " ")
        for n, piece in enumerate(pieces)
    )
