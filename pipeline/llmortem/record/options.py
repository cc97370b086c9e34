"""What a recording is asked to do."""

import re
from dataclasses import dataclass
from pathlib import Path

from yarl import URL

from llmortem.errors import LlmortemError

MIB = 1 << 20


@dataclass(frozen=True)
class Options:
    upstream: URL
    output: Path
    host: str
    port: int
    caller_header: str | None
    keeps_prompts: bool
    sample: float
    max_bytes: int
    metrics_path: str
    scrape_interval_s: float
    drain_s: float

    def __post_init__(self) -> None:
        names_here = {self.host, "127.0.0.1", "localhost", "0.0.0.0"}
        if self.upstream.port == self.port and self.upstream.host in names_here:
            raise LlmortemError(f"The recorder would forward to itself. Give it a --port other than {self.port}.")
        if self.caller_header is not None and not re.fullmatch(r"[\w.-]+", self.caller_header, re.ASCII):
            raise LlmortemError("--caller-header takes the name of a header, such as X-Team.")

    def upstream_url(self, raw_path: str, raw_query: str = "") -> URL:
        """The path on the upstream, byte for byte. Nothing in a path can change the host."""
        return URL.build(
            scheme=self.upstream.scheme,
            authority=self.upstream.raw_authority,
            path=f"{self.upstream.raw_path.rstrip('/')}/{raw_path.removeprefix('/')}",
            query_string=raw_query,
            encoded=True,
        )


def parse_upstream(text: str) -> URL:
    """A server's address as people type it: with or without `http://`, and with or without the `/v1` of a client."""
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        url = URL()
    # The text is not repeated in these messages, since it may hold a key.
    if url.scheme not in ("http", "https") or not url.host or url.host.isdigit():
        raise LlmortemError("UPSTREAM must be an HTTP server's address, such as http://127.0.0.1:8000.")
    if url.user or url.password or url.query_string or url.fragment:
        raise LlmortemError("Give UPSTREAM without a password or a query. Each client's own key is passed on.")
    return url.with_path(re.sub(r"(?:/v1(?:/chat)?(?:/completions)?)?/*$", "", url.raw_path), encoded=True)
