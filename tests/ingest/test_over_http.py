"""What talks to a server: the Prometheus source, and the trace recipe of docs/collecting.md. The server is a stub."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

from llmortem.ingest import query_api
from llmortem.ingest.stage import ingest
from llmortem.settings import Settings
from llmortem.workers.executors import open_executor
from tests.ingest.staging import Staging
from tests.readers.samples import REQUEST, chat, deltas, sse


@pytest.fixture
def server(monkeypatch):
    """Answers with the status and text that its `answer(request)` returns."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, text = stub.answer(self)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(query_api, "BACKOFF_S", 0)
    with HTTPServer(("127.0.0.1", 0), Handler) as stub:
        stub.url = f"http://127.0.0.1:{stub.server_port}"
        threading.Thread(target=stub.serve_forever, args=(0.01,), daemon=True).start()
        yield stub
        stub.shutdown()


def window(request):
    """A sample each minute, with its time as its value. A window of over 20 minutes is too large."""
    query = dict(parse_qsl(urlsplit(request.path).query))
    end, width = int(query["time"]), int(re.search(r"\[(\d+)s\]", query["query"])[1])
    if width > 1200:
        return 422, json.dumps({"status": "error", "error": "query processing would load too many samples"})
    values = [[at, str(at)] for at in range(end - width, end + 1) if at % 60 == 0]
    result = [{"metric": {"__name__": "vllm:num_requests_waiting"}, "values": values}]
    return 200, json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


def fetch(lake, server):
    settings = Settings(prometheus=[{"url": server.url, "backfill_hours": 1}])
    with lake.lake.writing(), open_executor(None) as executor:
        return ingest(lake.lake, settings, [], executor).problems


def test_a_fetch_narrows_its_windows_and_resumes_after_an_outage(tmp_path, server):
    lake, began, answered = Staging(tmp_path), time.time(), []

    def failing_midway(request):
        answered.append(request.path)
        return window(request) if len(answered) < 4 else (503, "down")

    server.answer = failing_midway
    assert "resumes where this one stopped" in fetch(lake, server)[0]
    assert len(lake.rows("samples", "value")) == 30
    server.answer = window
    assert fetch(lake, server) == []
    values = [int(value) for value in lake.rows("samples", "value")]
    assert values == list(range(values[0], values[-1] + 1, 60))
    assert values[0] < began - 3500 < began - 125 < values[-1]


def test_credentials_come_from_the_environment(tmp_path, server, monkeypatch):
    lake = Staging(tmp_path)
    server.answer = lambda request: window(request) if request.headers["Authorization"] == "Bearer t0" else (401, "")
    assert "$LLMORTEM_PROMETHEUS_TOKEN" in fetch(lake, server)[0]
    monkeypatch.setenv("LLMORTEM_PROMETHEUS_TOKEN", "t0")
    assert fetch(lake, server) == []
    assert len(lake.rows("samples", "value")) == 60


def test_the_documented_trace_recipe_writes_what_is_read(tmp_path, server):
    page = (Path(__file__).parents[2] / "docs/collecting.md").read_text()
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], recipe := {})
    answers = iter([(200, json.dumps(chat())), (200, sse(*deltas())), (502, "<html>")])
    server.answer = lambda request: request.rfile.read(int(request.headers["Content-Length"])) and next(answers)
    lake = Staging(tmp_path)
    with lake.write("trace.jsonl", "").open("w") as file:
        for stream in (False, True, True):
            recipe["traced_chat"](server.url, REQUEST | {"stream": stream}, file)
    lake.run()
    assert lake.rows("requests", "http_status", "excerpt", "chunks") == [
        (200, "Paris.", None), (200, "Paris.", 3), (502, None, None),
    ]  # fmt: skip
    assert all(id_.startswith("chatcmpl-") for id_ in lake.rows("requests", "request_id"))
