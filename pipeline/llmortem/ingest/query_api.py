"""GET requests to the query API of Prometheus or Loki: credentials, the tenant, retries, and what an error means."""

import json
import os
import re
import time
from typing import Any

from llmortem.errors import LlmortemError
from llmortem.settings import Loki, Prometheus

CONNECT_TIMEOUT_S, TIMEOUT_S = 10, 120
RETRIES, BACKOFF_S = 3, 0.5
# The lake is locked during a fetch. A server that asks for a longer wait gets it from the next batch.
_LONGEST_WAIT_S = 30
_RETRIED = (429, 500, 502, 503)
_TIMED_OUT = re.compile(r"timed out|deadline exceeded|timeout exceeded|maxQueryDuration", re.IGNORECASE)
_OVER_LIMIT = re.compile(
    r"""
    too\ many\ (?:samples|bytes)                                          # Prometheus, Loki
    | err-mimir-max-[\w-]*(?:per-query|query-length)                      # Mimir
    | (?:exceeded\ the\ maximum|hit\ the\ max)\ number\ of | time\ range\ exceeds\ the\ limit   # Mimir, Cortex, Loki
    | exceeded\ \w+\ limit | limit\ \d+\ violated                         # Thanos
    | -search\.max(?:Samples|UniqueTimeseries|Series|ResponseSeries|Memory) # VictoriaMetrics
    | max\ entries\ limit | exceeded\ maximum | larger\ than\ max         # Loki, Prometheus, gRPC
    """,
    re.IGNORECASE | re.VERBOSE,
)


class TooLargeError(LlmortemError):
    """A smaller query may succeed."""


class TooSlowError(TooLargeError):
    """The server, a proxy or this client gave up waiting."""


def raise_if_too_large(text: str) -> None:
    if _OVER_LIMIT.search(text):
        raise TooLargeError(text)
    if _TIMED_OUT.search(text):
        raise TooSlowError(text)


def any_of(values: list[str], suffix: str = "") -> str:
    """A quoted PromQL or LogQL pattern for exactly these label values, each followed by the pattern `suffix`."""
    return json.dumps(f"({'|'.join(map(re.escape, values))}){suffix}", ensure_ascii=False)


class QueryApi:
    def __init__(self, server: Prometheus | Loki) -> None:
        import requests

        if not server.url.startswith(("http://", "https://")):
            raise LlmortemError("`url` must start with http:// or https://.")
        self._server, self.session = server, requests.Session()
        if token := os.environ.get(server.token_env, "").strip():
            if not (token.isascii() and token.isprintable()):
                raise LlmortemError(f"${server.token_env} has characters that no token has.")
            self.session.headers["Authorization"] = f"Bearer {token}"
        elif login := os.environ.get(server.basic_auth_env, "").strip():
            user, _, password = os.fsencode(login).partition(b":")
            self.session.auth = (user, password)  # type: ignore[assignment]
        if server.tenant:
            self.session.headers["X-Scope-OrgID"] = server.tenant

    def get(self, path: str, **parameters: str | int) -> dict[str, Any]:
        """A successful answer. Errors are worded to follow the server's name and a colon."""
        import requests

        url, timeouts = self._server.url.rstrip("/") + path, (CONNECT_TIMEOUT_S, TIMEOUT_S)
        for attempt in range(RETRIES + 1):
            wait_s = BACKOFF_S * 2**attempt
            try:
                response = self.session.get(url, params=parameters, timeout=timeouts)
            except requests.ReadTimeout:
                raise TooSlowError(f"no answer in {TIMEOUT_S} s") from None
            except requests.exceptions.SSLError:
                raise LlmortemError("TLS failed. For a private authority, set $REQUESTS_CA_BUNDLE.") from None
            except requests.RequestException as error:
                failure = f"no answer ({type(error).__name__})"
            else:
                if response.status_code == 200:
                    return _answer(response)
                failure = self._failure(response)
                asked_s = response.headers.get("Retry-After", "")
                wait_s = max(wait_s, int(asked_s)) if asked_s.isdecimal() else wait_s
                if wait_s > _LONGEST_WAIT_S:
                    raise LlmortemError(f"{failure}, and it asks for a pause of {wait_s:,} s.")
            if attempt < RETRIES:
                time.sleep(wait_s)
        raise LlmortemError(f"{failure}, also after {RETRIES} retries.")

    def _failure(self, response: Any) -> str:
        """Describes a failure that is worth another try, and raises any other."""
        status, text, server = response.status_code, _error_text(response), self._server
        failure = f"HTTP {status} ({text})" if text else f"HTTP {status}"
        if "no org id" in text:
            raise LlmortemError("it needs a tenant. Set `tenant`, or pass --tenant.")
        if status in (401, 403):
            raise LlmortemError(f"access denied. Set ${server.token_env} or ${server.basic_auth_env}.")
        if status in (404, 405):
            raise LlmortemError(f"HTTP {status}. Is `url` its base address?")
        if status in (408, 504, 524):
            raise TooSlowError(failure)
        raise_if_too_large(failure)
        if status not in _RETRIED:
            raise LlmortemError(f"the query failed with {failure}.")
        return failure


def _error_text(response: Any) -> str:
    """Prometheus puts an error in JSON, and Loki in plain text. A proxy's web page says nothing of use."""
    try:
        text = str(response.json()["error"])
    except (ValueError, KeyError, TypeError):
        text = "" if response.text.lstrip().startswith("<") else response.text
    text = " ".join(text.split())
    # VictoriaMetrics quotes the query first, and gives the reason last.
    return text if len(text) <= 600 else f"{text[:200]} … {text[-400:]}"


def _answer(response: Any) -> dict[str, Any]:
    try:
        answer: dict[str, Any] = response.json()
        if answer["status"] == "success" and answer["data"]["resultType"] in ("matrix", "streams"):
            answer["data"]["result"] = list(answer["data"]["result"] or [])
            return answer
    except (ValueError, KeyError, TypeError):
        pass
    raise LlmortemError("it answered, but not with a query's result. Is `url` its base address?")
