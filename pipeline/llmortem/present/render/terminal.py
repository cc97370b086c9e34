"""Blocks of text for a terminal or a plain-text message. Nothing in them is ever taken for markup."""

import re

from rich.console import Console
from rich.table import Table
from rich.text import Text

from llmortem.present.views.document import Block, Tone
from llmortem.text.escaping import one_line, plain

_WIDEST = 120
_STYLES: dict[Tone, str] = {
    "plain": "bold",
    "good": "bold green",
    "warning": "bold yellow",
    "bad": "bold red",
    "aside": "",
}


def print_blocks(blocks: list[Block]) -> None:
    console = Console(highlight=False)
    console.width = min(console.width, _WIDEST) if console.is_terminal else _WIDEST
    print("\n".join(_drawn(block, console) for block in blocks), end="", flush=True)


def as_text(blocks: list[Block]) -> str:
    """Without colours and without wrapping, for a reader that wraps lines itself."""
    paragraphs = []
    for block in blocks:
        lines = [one_line(block.heading)]
        for item in block.items:
            label = "- " if item.label in ("-", "") else f"{one_line(item.label)}: "
            text = plain(item.text) if item.kind == "verbatim" else one_line(item.text)
            lines.append(label + text + (f" [{one_line(item.source)}]" if item.source else ""))
        paragraphs.append("\n".join(lines) + "\n")
    return "\n".join(paragraphs)


def _drawn(block: Block, console: Console) -> str:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(width=1)
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for item in block.items:
        text = Text(plain(item.text) if item.kind == "verbatim" else one_line(item.text))
        if item.source:
            text.append(f" [{one_line(item.source)}]", "dim")
        grid.add_row("", Text(one_line(item.label)), text)
    with console.capture() as captured:
        console.print(Text(one_line(block.heading), _STYLES[block.tone]))
        if block.items:
            console.print(grid)
    return re.sub(r"(?m) +$", "", captured.get())
