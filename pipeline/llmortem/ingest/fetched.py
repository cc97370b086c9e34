"""What was fetched for one period, in Unix seconds, from a server that is queried by time."""

from collections.abc import Mapping
from typing import NamedTuple

from llmortem.readers.base import Parsed


class Fetched(NamedTuple):
    start: int
    end: int
    parsed: Parsed
    is_final: bool = True
    """If not, the server may yet have more for this period, so the next batch replaces these rows."""
    deployments: Mapping[str, str] = {}
    """By origin, where labels give them."""
    is_repeat: bool = False
    """Whether the lake has some of these samples already."""
