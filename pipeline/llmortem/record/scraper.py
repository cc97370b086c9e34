"""Scrapes the upstream's metrics, each scrape under a line with its time."""

import asyncio
import logging
import time
from collections.abc import Callable

import aiohttp

from llmortem.record.options import MIB, Options
from llmortem.record.trace import iso_time

log = logging.getLogger("llmortem.record")

_TIMEOUT_S = 10
_LARGEST_SCRAPE_BYTES = 16 * MIB


class Scraper:
    def __init__(self, options: Options, session: aiohttp.ClientSession, record: Callable[[bytes], None]) -> None:
        self._url, self._interval_s = options.upstream_url(options.metrics_path), options.scrape_interval_s
        self._session, self._record = session, record
        self._problem: str | None = None

    async def run(self) -> None:
        while True:
            started = time.monotonic()
            await self.scrape(_TIMEOUT_S)
            await asyncio.sleep(max(self._interval_s - (time.monotonic() - started), 0))

    async def scrape(self, timeout_s: float) -> None:
        """A problem is logged when it begins, and not for each scrape that it lasts."""
        try:
            async with asyncio.timeout(timeout_s):
                problem = await self._fetch()
        except (aiohttp.ClientError, TimeoutError):
            problem = "no answer"
        if problem and problem != self._problem:
            log.warning("Cannot scrape %s (%s), and will keep trying. See --metrics-path.", self._url, problem)
        self._problem = problem

    async def _fetch(self) -> str | None:
        text = bytearray()
        async with self._session.get(self._url, allow_redirects=False) as answer:
            if answer.status != 200:
                return f"HTTP {answer.status}"
            async for data in answer.content.iter_any():
                text += data
                if len(text) > _LARGEST_SCRAPE_BYTES:
                    return f"more than {_LARGEST_SCRAPE_BYTES // MIB} MiB"
        if not text.strip() or text.lstrip().startswith((b"<", b"{", b"[")):
            return "not Prometheus text"
        self._record(b"%b\n%b\n" % (iso_time(time.time()).encode(), bytes(text).rstrip()))
        return None
