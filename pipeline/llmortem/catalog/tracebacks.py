"""An error message taken apart: its chain of exceptions, their frames, and the lines that are left."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

_MOST_LINES, _LINE_CHARS = 400, 2000
_FRAMES_OF_CRASH = 6
_PREFIX = re.compile(r"^(?:\[rank\d+\]: ?)?(?: +[|+] ?)?")
_FRAME = re.compile(r'\s*File "([^"]*)", line \d+(?:,? in (\S+))?')
_PREFIXED_FRAME = re.compile(r'([^\s"][^"]{0,150}?(?:[\]|:)>Z]|\d(?=\t)))[ \t]+File "[^"]+", line \d+, in ')
_GAP = r"[ \t]?"
_OPENING = re.compile(r"(?:Exception Group )?Traceback \(most recent call \w+\):?\s*$")
_COMMENT = re.compile(r"(?:^|\s)# (?!of\b).*")
_LINK = re.compile(r"\s*(?:(During handling of)|The above exception)")
_NATIVE_FRAME = re.compile(r"\s*frame #\d|\s*[\^~]+\s*$|\s*\[Previous line repeated")
_NAMED_LIKE_ONE = re.compile(r"((?:\w+\.)*\w*(?:Error|Exception|Interrupt|Exit))(?:\(|:|$)")
_ANY_CLASS = re.compile(r"((?:\w+\.)*[A-Z]\w*|(?:\w+\.)+\w+)(?::|$)")
_LIBRARY_FOLDER = re.compile(r".*/(?:site|dist)-packages/")
# An environment is often named after a package, such as nixl.
_ENVIRONMENT = re.compile(rf"{_LIBRARY_FOLDER.pattern}|.*(?=/lib(?:64)?/python3)")


class Frame(NamedTuple):
    path: str
    function: str

    @property
    def place(self) -> str:
        """As signatures test it: `vllm/config/model.py:__post_init__`."""
        return f"{_ENVIRONMENT.sub('', self.path, count=1)}:{self.function}"

    @property
    def package(self) -> str:
        """Empty for a file that is not installed."""
        return self.place.partition("/")[0] if _LIBRARY_FOLDER.match(self.path) else ""

    @property
    def file(self) -> str:
        return self.path.rpartition("/")[2]


class Raised(NamedTuple):
    type: str
    line: int
    """Its place in `ErrorText.lines`."""
    frames: tuple[Frame, ...]
    """Innermost first."""
    is_while_handling: bool
    """Whether it was raised while the exception before it was handled, and not because of it."""


@dataclass
class ErrorText:
    lines: list[str] = field(default_factory=list)
    """Without stack frames, whose source lines and function names would match signatures by accident."""
    exceptions: list[Raised] = field(default_factory=list)
    """In the order printed, so the first is where the trouble began."""
    frames: list[Frame] = field(default_factory=list)
    """All of them, also those of a native crash that ends in no exception."""
    crashed_from: int = 0
    """Where the frames of the thread that crashed begin."""

    @property
    def crashed_in(self) -> list[Frame]:
        """The innermost frames of a native crash, which prints them first. Other threads' follow."""
        return self.frames[self.crashed_from :][:_FRAMES_OF_CRASH]

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


def unknown_prefix(lines: Iterable[str]) -> str | None:
    """A pattern for what some collector put before every line, learnt from what stands before the frames."""
    before = (found[1] for line in lines if (found := _PREFIXED_FRAME.match(line)))
    shapes = Counter(re.sub(r"\d+", r"\\d+", re.escape(prefix)) for prefix in before)
    return f"^(?:{'|'.join(f'{shape}{_GAP}' for shape in sorted(shapes, key=len, reverse=True))})" if shapes else None


def _without_comment(line: str) -> str:
    """A script's comment may name an error that it guards against. An exception's message has no comments."""
    return line if _NAMED_LIKE_ONE.match(line) else _COMMENT.sub("", line).strip()


@lru_cache(maxsize=2048)
def parse_error(message: str) -> ErrorText:
    parsed, frames = ErrorText(), list[Frame]()
    is_while_handling = False
    lines = [_PREFIX.sub("", line[:_LINE_CHARS]).rstrip() for line in message.split("\n")]
    # A paste may begin in the middle of a frame.
    source_lines = 3 if len(lines) > 1 and lines[0].startswith("    ") else 0
    for line in lines:
        if frame := _FRAME.match(line):
            frames.append(Frame(frame[1].replace("\\", "/"), frame[2] or "<module>"))
            parsed.frames.append(frames[-1])
            source_lines = _MOST_LINES
        elif not line or _NATIVE_FRAME.match(line):
            continue
        elif line.startswith("Current thread 0x"):
            parsed.crashed_from = len(parsed.frames)
        elif link := _LINK.match(line):
            is_while_handling = bool(link[1])
        elif source_lines and line.startswith("  ") and not _NAMED_LIKE_ONE.match(line.lstrip()):
            source_lines -= 1
        elif len(parsed.lines) < _MOST_LINES and (line := _without_comment(_OPENING.sub("", line).strip())):
            source_lines = 0
            if named := (line.strip(":- ") != "Error" and _NAMED_LIKE_ONE.match(line)) or (
                frames and _ANY_CLASS.match(line)
            ):
                parsed.exceptions.append(Raised(named[1], len(parsed.lines), (*reversed(frames),), is_while_handling))
                frames, is_while_handling = [], False
            parsed.lines.append(line)
    if frames and len(parsed.exceptions) == len(parsed.lines) == 1 and not parsed.exceptions[0].frames:
        # A person may name the exception first, and then where it was raised.
        parsed.exceptions[0] = parsed.exceptions[0]._replace(frames=(*reversed(frames),))
    return parsed
