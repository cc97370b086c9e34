"""The trace recipe of docs/collecting.md, against a stub server."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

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
    with HTTPServer(("127.0.0.1", 0), Handler) as stub:
        stub.url = f"http://127.0.0.1:{stub.server_port}"
        threading.Thread(target=stub.serve_forever, args=(0.01,), daemon=True).start()
        yield stub
        stub.shutdown()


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
