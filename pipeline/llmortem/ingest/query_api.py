"""GET requests to the query API of Prometheus or Loki: credentials, the tenant, retries, and what an error means."""

import json
import os
import re
from typing import Any, Self, TypeVar

import msgspec
import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import ReadTimeoutError
from urllib3.util import Retry

from llmortem.errors import LlmortemError
from llmortem.settings import Loki, Prometheus

CONNECT_TIMEOUT_S, TIMEOUT_S = 10, 120
RETRIES, BACKOFF_S = 3, 0.5
# The lake is locked during a fetch. A server that asks for a longer wait gets it from the next batch.
_LONGEST_WAIT_S = 30
_RETRIED, _NOT_ACCEPTED = (429, 500, 502, 503), (400, 414, 422, 431, 501)
_TIMED_OUT = re.compile(r"timed out|deadline exceeded|timeout exceeded|maxQueryDuration", re.IGNORECASE)
_OVER_LIMIT = re.compile(
    r"""
    too\ many\ (?:samples|bytes) | query\ too\ large                      # Prometheus, Loki
    | err-mimir-max-[\w-]*(?:per-query|query-length)                      # Mimir
    | (?:exceeded\ the\ maximum|hit\ the\ max)\ number\ of | time\ range\ exceeds\ the\ limit   # Mimir, Cortex, Loki
    | exceeded\ \w+\ limit | limit\ \d+\ violated                         # Thanos
    | -search\.max(?:Samples|UniqueTimeseries|Series|ResponseSeries|Memory) # VictoriaMetrics
    | max\ entries\ limit | exceeded\ maximum | larger\ than\ max         # Loki, Prometheus, gRPC
    """,
    re.IGNORECASE | re.VERBOSE,
)
T = TypeVar("T")


class NotAcceptedError(LlmortemError):
    """The server does not take a query of this form."""


class TooLargeError(LlmortemError):
    """A smaller query may succeed."""


class TooSlowError(TooLargeError):
    """The server, a proxy or this client gave up waiting."""


def raise_if_too_large(text: str) -> None:
    if _OVER_LIMIT.search(text):
        raise TooLargeError(text)
    if _TIMED_OUT.search(text):
        raise TooSlowError(text)


class QueryApi:
    def __init__(self, server: Prometheus | Loki) -> None:
        if not server.url.startswith(("http://", "https://")):
            raise LlmortemError("`url` must start with http:// or https://.")
        self._server, self.session = server, requests.Session()
        retries = _Retry(total=RETRIES, backoff_factor=BACKOFF_S, status_forcelist=_RETRIED, raise_on_status=False)
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, HTTPAdapter(max_retries=retries))
        if token := os.environ.get(server.token_env, "").strip():
            if not (token.isascii() and token.isprintable()):
                raise LlmortemError(f"${server.token_env} has characters that no token has.")
            self.session.headers["Authorization"] = f"Bearer {token}"
        elif login := os.environ.get(server.basic_auth_env, "").strip():
            user, _, password = os.fsencode(login).partition(b":")
            self.session.auth = (user, password)  # type: ignore[assignment]
        if server.tenant:
            self.session.headers["X-Scope-OrgID"] = server.tenant

    def get(self, path: str, shape: type[T], **parameters: str | int) -> T:
        """A successful answer. Errors are worded to follow the server's name and a colon."""
        url = self._server.url.rstrip("/") + path
        try:
            response = self.session.get(url, params=parameters, timeout=(CONNECT_TIMEOUT_S, TIMEOUT_S))
        except requests.exceptions.SSLError:
            raise LlmortemError("TLS failed. For a private authority, set $REQUESTS_CA_BUNDLE.") from None
        except requests.RequestException as error:
            raise LlmortemError(f"no answer ({type(error).__name__}).") from None
        if response.status_code != 200:
            raise self._error(response.status_code, response.content)
        try:
            return msgspec.json.decode(response.content.decode(errors="replace"), type=shape)
        except msgspec.DecodeError:
            raise LlmortemError("it answered, but not with a query's result. Is `url` its base address?") from None

    def _error(self, status: int, body: bytes) -> LlmortemError:
        failure, server = _failure(status, body), self._server
        if "no org id" in failure:
            return LlmortemError("it needs a tenant. Set `tenant`, or pass --tenant.")
        if status in (401, 403):
            return LlmortemError(f"access denied. Set ${server.token_env} or ${server.basic_auth_env}.")
        if status in (404, 405):
            return LlmortemError(f"HTTP {status}. Is `url` its base address?")
        if status in (408, 504, 524):
            return TooSlowError(failure)
        raise_if_too_large(failure)
        if status in _RETRIED:
            return LlmortemError(f"{failure}, also after {RETRIES} retries.")
        return (NotAcceptedError if status in _NOT_ACCEPTED else LlmortemError)(f"the query failed with {failure}.")


class _Retry(Retry):
    """Gives up at once where the same query would fail again, or the wait would be long."""

    def increment(self, *arguments: Any, **keywords: Any) -> Self:
        if isinstance(keywords.get("error"), ReadTimeoutError):
            raise TooSlowError(f"no answer in {TIMEOUT_S} s")
        if response := keywords.get("response"):
            wait_s = response.headers.get("Retry-After", "")
            # After the last try, the body is left for the caller to read.
            if self.total:
                failure = _failure(response.status, response.read(decode_content=True))
                raise_if_too_large(failure)
                if wait_s.isdecimal() and int(wait_s) > _LONGEST_WAIT_S:
                    raise LlmortemError(f"{failure}, and it asks for a pause of {int(wait_s):,} s.")
        return super().increment(*arguments, **keywords)

    def parse_retry_after(self, retry_after: str) -> float:
        return min(int(retry_after), _LONGEST_WAIT_S) if retry_after.isdecimal() else 0


def _failure(status: int, body: bytes) -> str:
    """Prometheus puts an error in JSON, and Loki in plain text. A proxy's web page says nothing of use."""
    text = body.decode(errors="replace")
    try:
        text = str(json.loads(text)["error"])
    except (ValueError, KeyError, TypeError):
        text = "" if text.lstrip().startswith("<") else text
    text = " ".join(text.split())
    # VictoriaMetrics quotes the query first, and gives the reason last.
    text = text if len(text) <= 600 else f"{text[:200]} … {text[-400:]}"
    return f"HTTP {status} ({text})" if text else f"HTTP {status}"
