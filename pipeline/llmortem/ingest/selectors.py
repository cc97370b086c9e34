"""Label matchers in PromQL and LogQL."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from llmortem.errors import LlmortemError

_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`)"""
_MATCHER = rf"\s*(\w+|{_STRING})\s*(=~|!~|!=|=)\s*({_STRING})\s*"
_SELECTOR = re.compile(rf"\s*([\w:]+)?\s*(?:\{{((?:{_MATCHER},?)*)\s*\}})?\s*")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def any_of(values: Iterable[str], suffix: str = "") -> str:
    """A quoted pattern for exactly these label values, each followed by the pattern `suffix`."""
    return quoted(f"({'|'.join(map(re.escape, values))}){suffix}")


def sorts_before(bound: str) -> str:
    """A pattern for the texts that sort before this one. With it, a short query asks for a range of any size."""
    pattern = ""
    for position, char in enumerate(reversed(bound)):
        # VictoriaMetrics cannot read a pattern with the lowest characters, so ranges begin at the tab.
        lower = f"[\\x09-{_literal(chr(max(ord(char) - 1, 9)))}].*"
        pattern = f"(?:{lower}|{_literal(char)}{pattern})?" if position else f"(?:{lower})?"
    return pattern


def _literal(char: str) -> str:
    return f"\\x{ord(char):02x}" if char.isascii() and not char.isalnum() else char


class Selector(NamedTuple):
    """A PromQL selector, with the pattern for its metrics' names apart from its other matchers."""

    names: str | None
    matchers: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Selector":
        whole = _SELECTOR.fullmatch(text)
        if whole is None:
            raise LlmortemError('`selector` must only select series, as {__name__=~"vllm:.*", namespace="llm"} does.')
        names, matchers = whole[1], []
        for label, operator, value in re.findall(_MATCHER, whole[2] or ""):
            if label == "__name__" and operator in ("=", "=~") and names is None:
                plain = value[1:-1] if value[0] == "`" else re.sub(r"\\(.)", r"\1", value[1:-1])
                names = plain if operator == "=~" else re.escape(plain)
            else:
                matchers.append(f"{label}{operator}{value}")
        return cls(names, tuple(matchers))

    def takes(self, name: str) -> bool:
        try:
            return self.names is None or re.fullmatch(self.names, name) is not None
        except re.error as error:
            raise LlmortemError(f"the pattern for `__name__` in `selector` cannot be read ({error}).") from None

    def narrowed(self, *matchers: str) -> "Selector":
        return Selector(self.names, (*self.matchers, *matchers))

    def text(self) -> str:
        by_name = [] if self.names is None else [f"__name__=~{quoted(self.names)}"]
        return f"{{{','.join([*by_name, *self.matchers])}}}"

    def exactly(self, name: str) -> str:
        return f"{name}{{{','.join(self.matchers)}}}" if self.matchers else name
