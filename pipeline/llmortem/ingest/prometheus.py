"""Fetches raw samples from a Prometheus server, a window at a time, from where the last fetch stopped."""

import math
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llmortem.errors import LlmortemError
from llmortem.ingest.segments import Stager
from llmortem.ingest.task import Outcome, TaskResult
from llmortem.lake.manifest import Entry, Manifest, Source
from llmortem.lake.store import Lake
from llmortem.names import public_name
from llmortem.readers.metrics.api import read_query_result
from llmortem.settings import Prometheus, Settings

# A sample is stamped when its scrape begins, and stored when it ends.
SETTLE_S = 60
TIMEOUT_S = 120
RETRIES, BACKOFF_S = 3, 0.5
_TOO_BIG = ("too many samples", "query timed out", "exceeded maximum", "deadline exceeded")


class _TooBigError(LlmortemError):
    pass


def source_name(server: Prometheus) -> str:
    return public_name(server.url)


def is_due(server: Prometheus, manifest: Manifest) -> bool:
    """Whether a whole window of samples is waiting."""
    cursor = manifest.cursors.get(_cursor_key(server), 0)
    return time.time() - SETTLE_S - cursor >= server.window_minutes * 60


def server_warnings(manifest: Manifest, settings: Settings) -> list[str]:
    """What the servers said about their answers during the last fetch."""
    sources = (manifest.sources.get(name) for name in dict.fromkeys(map(source_name, settings.prometheus)))
    return [f"{source.path}: {note}" for source in sources if source for note in source.notes]


def _cursor_key(server: Prometheus) -> str:
    return f"{source_name(server)} {server.selector}"


def fetch_all(lake: Lake, settings: Settings, manifest: Manifest, problems: list[str]) -> Iterator[TaskResult]:
    """Stage what is new on each server, and move its cursor. What arrived before a failure is kept."""
    for server in settings.prometheus:
        name, key = source_name(server), _cursor_key(server)
        known = manifest.sources.get(name) or Source(
            name, name, name, name, "prometheus", "prometheus server", time.time()
        )
        source, stager = replace(known, notes=[]), Stager(lake)
        until = math.floor(time.time()) - SETTLE_S
        try:
            for end, answer in _windows(
                server, int(manifest.cursors.get(key, until - server.backfill_hours * 3600)), until
            ):
                batch = read_query_result(answer, 1, name)
                records, rejected = stager.add(batch, source.id, is_provisional=False)
                source.records, source.rejected = source.records + records, source.rejected + rejected
                source.notes = list(dict.fromkeys([*source.notes, *batch.notes]))
                manifest.cursors[key] = end
        except LlmortemError as error:
            problems.append(f"{name}: {error} The next run resumes where this one stopped.")
        segments = stager.close()
        if source != known or name not in manifest.sources:
            yield TaskResult({name: [Outcome(Entry(name, "read", 0), source)]}, stager.files, segments)


def _windows(server: Prometheus, start: int, until: int) -> Iterator[tuple[int, dict[str, Any]]]:
    import requests
    from requests.adapters import HTTPAdapter, Retry

    if not server.url.startswith(("http://", "https://")):
        raise LlmortemError("`url` must start with http:// or https://.")
    session = requests.Session()
    retry = Retry(RETRIES, backoff_factor=BACKOFF_S, status_forcelist=(429, 500, 502, 503, 504), raise_on_status=False)
    session.mount(server.url, HTTPAdapter(max_retries=retry))
    if token := os.environ.get(server.token_env, "").strip():
        session.headers["Authorization"] = f"Bearer {token}"
    elif login := os.environ.get(server.basic_auth_env, "").strip():
        user, _, password = login.partition(":")
        session.auth = (user, password)
    width = max(int(server.window_minutes * 60), 1)
    with session:
        while start < until:
            end = min(start + width, until)
            # A range selector gives the samples as they were scraped, where query_range would resample them.
            query = {"query": f"{server.selector}[{end - start}s]", "time": str(end)}
            try:
                answer = _checked(
                    session.get(f"{server.url.rstrip('/')}/api/v1/query", params=query, timeout=TIMEOUT_S), server
                )
            except _TooBigError:
                if end - start == 1:
                    raise LlmortemError("even one second holds too many samples. Narrow `selector`.") from None
                width = (end - start) // 2
                continue
            except requests.RequestException as error:
                raise LlmortemError(f"no answer after {RETRIES} retries ({type(error).__name__}).") from None
            # Prometheus 2 includes the window's start, which the window before already gave.
            for series in answer["data"]["result"]:
                series["values"] = [point for point in series.get("values", []) if point[0] > start]
            yield end, answer
            start = end


def _checked(response: Any, server: Prometheus) -> dict[str, Any]:
    if response.status_code in (401, 403):
        raise LlmortemError(f"access denied. Set ${server.token_env} or ${server.basic_auth_env}.")
    try:
        answer: dict[str, Any] = response.json()
        is_success = answer["status"] == "success"
    except (ValueError, KeyError, TypeError):
        raise LlmortemError(
            f"HTTP {response.status_code}, and no Prometheus answer. Is `url` its base address?"
        ) from None
    if not is_success:
        error = str(answer.get("error"))[:300]
        raise (_TooBigError if any(words in error for words in _TOO_BIG) else LlmortemError)(
            f"the query failed: {error}."
        )
    if answer.get("isPartial"):
        answer["warnings"] = [*answer.get("warnings", []), "the answer is partial; samples are missing."]
    return answer
