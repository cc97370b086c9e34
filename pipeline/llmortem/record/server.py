"""The recorder's life: it starts, serves until a signal, and drains."""

import asyncio
import logging
import os
import resource
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass

import uvloop
from aiohttp import web, web_protocol
from aiohttp.http import HttpProcessingError, RawRequestMessage
from aiohttp.http_parser import HttpRequestParserPy
from yarl import URL

from llmortem.errors import LlmortemError
from llmortem.record.folder import Folder
from llmortem.record.options import Options
from llmortem.record.proxy import BUFFER_BYTES, LONGEST_HEADER_BYTES, Proxy, upstream_session
from llmortem.record.scraper import Scraper
from llmortem.record.writer import Writer
from llmortem.text.words import count

log = logging.getLogger("llmortem.record")

_BACKLOG = 2048
_MOST_OPEN_FILES = 65536
_LAST_SCRAPE_S = 1
_CANCEL_S = 0.2
_POLL_S = 0.05
# How long the writer's thread may hold the interpreter while a request waits. Python's default is 5 ms.
_THREAD_TURN_S = 0.0005


@dataclass(frozen=True)
class Recording:
    port: int
    writer: Writer
    hurry: asyncio.Event
    """Set it to cut the drain short."""


class _RequestParser(HttpRequestParserPy):
    """vLLM accepts a repeated Content-Type or User-Agent and reads the first. aiohttp's parser refuses the request."""

    def parse_message(self, lines: list[bytes]) -> RawRequestMessage:
        for name in (b"content-type:", b"user-agent:"):
            repeats = [number for number, line in enumerate(lines) if line[: len(name)].lower() == name][1:]
            lines = [line for number, line in enumerate(lines) if number not in repeats]
        return super().parse_message(lines)


def record(options: Options) -> None:
    logging.basicConfig(format="llmortem: %(message)s", handlers=[_own_messages()], level=logging.INFO)
    sys.setswitchinterval(_THREAD_TURN_S)
    # Each stream takes two sockets, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_OPEN_FILES)), hard))
    # aiohttp has no setting for its parser.
    vars(web_protocol)["HttpRequestParser"] = _RequestParser
    uvloop.run(_record_until_signalled(options))


def _own_messages() -> logging.Handler:
    """aiohttp logs the bytes of a malformed request, and those may be a key or a prompt."""
    handler = logging.StreamHandler()
    handler.addFilter(lambda entry: not (entry.exc_info and isinstance(entry.exc_info[1], HttpProcessingError)))
    return handler


async def _record_until_signalled(options: Options) -> None:
    stop = asyncio.Event()
    async with recording(options) as started:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: (started.hurry if stop.is_set() else stop).set()
            )
        address = URL.build(scheme="http", host=options.host, port=started.port)
        log.info("Listening on %s for %s, and recording into %s.", address, options.upstream, options.output)
        await stop.wait()
    log.info("Recorded %s, and dropped %d.", count(started.writer.written, "request"), started.writer.dropped)


@asynccontextmanager
async def recording(options: Options) -> AsyncIterator[Recording]:
    """Serves inside the block. Leaving it waits for the requests in flight, and writes what is left."""
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(closing(Folder(options.output, options.max_bytes)))
        writer = stack.enter_context(closing(Writer(folder, options)))
        session = await stack.enter_async_context(upstream_session())
        proxy = Proxy(options, session, writer.add_call)
        runner = web.AppRunner(
            proxy.application(), handler_cancellation=True, access_log=None, auto_decompress=False,
            read_bufsize=BUFFER_BYTES, max_line_size=LONGEST_HEADER_BYTES, max_field_size=LONGEST_HEADER_BYTES,
            shutdown_timeout=_CANCEL_S,
        )  # fmt: skip
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        site = await _listen(runner, options)
        if options.scrape_interval_s:
            scraper = Scraper(options, session, writer.add_scrape)
            stack.push_async_callback(scraper.scrape, _LAST_SCRAPE_S)
            stack.callback(asyncio.create_task(scraper.run()).cancel)
        started = Recording(runner.addresses[0][1], writer, asyncio.Event())
        yield started
        await site.stop()
        await _drain(proxy, options.drain_s, started.hurry)


async def _listen(runner: web.AppRunner, options: Options) -> web.TCPSite:
    site = web.TCPSite(runner, options.host, options.port, backlog=_BACKLOG)
    try:
        await site.start()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise LlmortemError(
            f"Cannot listen on {options.host}:{options.port}: {reason}. Give another --port or --host."
        ) from None
    return site


async def _drain(proxy: Proxy, limit_s: float, hurry: asyncio.Event) -> None:
    proxy.is_draining = True
    if proxy.in_flight:
        log.info("Waiting up to %g s for %s. Signal again to stop now.", limit_s, count(proxy.in_flight, "request"))
    with suppress(TimeoutError):
        async with asyncio.timeout(limit_s):
            while proxy.in_flight and not hurry.is_set():
                await asyncio.sleep(_POLL_S)
    proxy.is_stopping = True
