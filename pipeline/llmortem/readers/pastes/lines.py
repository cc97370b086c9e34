"""A paste's lines, from which each step takes those that it understands."""

from dataclasses import dataclass


@dataclass
class Line:
    number: int
    text: str
    block: int = 0
    """Changes at each Markdown fence. It is odd inside one."""
    last_number: int = 0
    """Where the line ends, if it was wrapped."""
    level: str | None = None
    logger: str | None = None

    @property
    def indent(self) -> int:
        return len(self.text) - len(self.text.lstrip())


def clear(lines: list[Line]) -> None:
    for line in lines:
        line.text = ""
