"""Small logs that are parsed together give the rows that each gives alone."""

import gzip

import pytest
from polars.testing import assert_frame_equal

from llmortem.ingest import small_logs
from tests.align.test_lasting_ids import crashing
from tests.ingest.staging import Staging
from tests.telemetry import START, Log

STAMP = f"{START:%FT%T}Z"
FILES = {
    "a-crash.log": crashing(pid=1).text(),
    "b-same-crash.log.gz": gzip.compress(crashing(pid=1).stats(400, 420).text().encode()),
    "c-cut-in-a-traceback.log": Log(pid=1).stats(0, 30).traceback(40, "Failed.", "").text().rstrip(),
    "d-starts-indented.log": Log(pid=1).say(40, "    more()\nValueError: no", "ERROR", "EngineCore_DP0").text(),
    "e-ends-partial.log": f"{STAMP} stdout F INFO 05-12 10:00:00 [a.py:1] one\n{STAMP} stdout P INFO 05-12 10:00:00 [a",
    "f-cri.log": f"{STAMP} stdout F INFO 05-12 10:00:01 [a.py:1] two\n",
    "g-new-year.log": "INFO 12-31 23:59:59 [a.py:1] old\nINFO 01-01 00:00:01 [a.py:1] new\n",
    "h-yearless.log": crashing(is_stamped=False).text(),
    "i-no-times.log": 'INFO:     10.0.0.1:5 - "POST /v1/completions HTTP/1.1" 200 OK\n' * 3,
    "j-compose.log": "".join(f"chat-{n % 2}  | INFO 05-12 10:00:0{n} [a.py:1] hello\n" for n in range(6)),
    "k-photo.png": b"\x89PNG\r\n\x1a\n" + bytes(range(32)) * 40,
}


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    return Staging(tmp_path_factory.mktemp("together")).read(FILES)


def test_they_give_the_same_rows(together, tmp_path, monkeypatch):
    monkeypatch.setattr(small_logs, "_LEAST_FILES", 99)
    alone = Staging(tmp_path).read(FILES)
    assert sum(source.offset == 0 for source in together.lake.manifest().sources.values()) == 10
    for table in ("logs", "lifecycle"):
        rows = [staging.table(table).drop("segment", strict=False) for staging in (together, alone)]
        assert_frame_equal(*rows, check_row_order=False)


def test_one_that_grows_is_not_doubled(together):
    before = together.table("logs").height
    together.write("a-crash.log", Log(pid=1).stats(500, 530).text(), "ab")
    together.run()
    assert together.table("logs").height == before + 3
