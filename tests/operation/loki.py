"""A stand-in for Loki's `query_range`, on 127.0.0.1. It follows Loki's documented limits, ranges and paging.

with serving_loki() as loki:
    loki.push({"pod": "chat-0", "container": "vllm"}, [(unix_seconds, "a line"), ...])
    Settings(loki=[{"url": loki.url}])
"""

import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

NS = 1_000_000_000
_STRING = r'"(?:[^"\\]|\\.)*"'
_MATCHER = rf"\s*(\w+)\s*(=~|!~|!=|=)\s*({_STRING})\s*,?"
_FILTER = rf"\s*(\|=|!=|\|~|!~)\s*({_STRING})"


class RefusedError(Exception):
    """Its arguments are the status and the plain text of the answer."""


def _holds(operator, wanted, text, regex):
    is_met = regex(wanted, text) if "~" in operator else wanted in text if regex is re.search else wanted == text
    return bool(is_met) != operator.startswith("!")


def _parse(query):
    """A stream selector and line filters, as a test of an entry's labels and line."""
    whole = re.fullmatch(rf"\{{(?P<matchers>(?:{_MATCHER})+)\}}(?P<filters>(?:{_FILTER})*)", query)
    if not whole:
        raise RefusedError(400, "parse error at line 1, col 1: syntax error")
    matchers = [(name, op, json.loads(value)) for name, op, value in re.findall(_MATCHER, whole["matchers"])]
    filters = [(op, json.loads(value)) for op, value in re.findall(_FILTER, whole["filters"])]
    if all(_holds(op, value, "", re.fullmatch) for _, op, value in matchers):
        raise RefusedError(
            400, "queries require at least one regexp or equality matcher that does not have an empty-compatible value"
        )
    return lambda labels, line: (
        all(_holds(op, value, labels.get(name, ""), re.fullmatch) for name, op, value in matchers)
        and all(_holds(op, value, line, re.search) for op, value in filters)
    )


class Loki:
    def __init__(self, tenant, max_entries, max_hours):
        self.tenant, self.max_entries, self.max_hours = tenant, max_entries, max_hours
        self.url, self.entries = None, []
        self.queries = []
        """The parameters of each request."""
        self.failing = ()
        """The numbers of the requests that get a 503."""

    def push(self, labels, lines, **metadata):
        """Lines are pairs of a Unix time in seconds and a text. They may be older than those before."""
        self.entries += [(round(at * 1e6) * 1000, labels, text, metadata) for at, text in lines]

    def answer(self, parameters, headers):
        self.queries.append(parameters)
        if len(self.queries) - 1 in self.failing:
            raise RefusedError(503, "no healthy upstream")
        if self.tenant and not headers["X-Scope-OrgID"]:
            raise RefusedError(401, "no org id")
        end = int(parameters.get("end", time.time_ns()))
        start, limit = int(parameters.get("start", end - 3600 * NS)), int(parameters.get("limit", 100))
        if limit > self.max_entries:
            limits = f"({limit} > {self.max_entries})"
            raise RefusedError(
                400, f"max entries limit per query exceeded, limit > max_entries_limit_per_query {limits}"
            )
        if end - start > self.max_hours * 3600 * NS:
            raise RefusedError(400, f"the query time range exceeds the limit (limit: {self.max_hours}h)")
        matches = _parse(parameters["query"])
        entries = self.entries if not self.tenant or headers["X-Scope-OrgID"] == self.tenant else []
        found = [entry for entry in entries if start <= entry[0] < end and matches(entry[1], entry[2])]
        found.sort(key=lambda entry: (entry[0], sorted(entry[1].items())))
        found = (found if parameters.get("direction") == "forward" else found[::-1])[:limit]
        is_categorized = headers["X-Loki-Response-Encoding-Flags"] == "categorize-labels"
        streams = {}
        for ns, labels, text, metadata in found:
            value = [str(ns), text, *([{"structuredMetadata": metadata} if metadata else {}] * is_categorized)]
            streams.setdefault(json.dumps(labels if is_categorized else labels | metadata, sort_keys=True), []).append(
                value
            )
        result = [{"stream": json.loads(labels), "values": values} for labels, values in sorted(streams.items())]
        return json.dumps({"status": "success", "data": {"resultType": "streams", "result": result}})


@contextmanager
def serving_loki(tenant=None, max_entries=5000, max_hours=721):
    loki = Loki(tenant, max_entries, max_hours)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            address = urlsplit(self.path)
            try:
                if address.path != "/loki/api/v1/query_range":
                    raise RefusedError(404, "404 page not found")
                status, text = 200, loki.answer(dict(parse_qsl(address.query)), self.headers)
            except RefusedError as error:
                status, text = error.args
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        loki.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield loki
        finally:
            server.shutdown()
