"""The output folder: its cap, and a disk that is full or slow."""

import os
import random
import resource
import threading
from contextlib import closing

import pytest
from aiohttp import web

from llmortem.errors import LlmortemError
from llmortem.record.folder import Folder
from tests.lakes import analyse
from tests.record.harness import CHAT, QUESTION, answer, recorded, records, replying, run_async, until, written


def test_files_rotate_and_the_oldest_go_to_keep_the_cap_across_restarts(tmp_path):
    (tmp_path / "server.log").write_text("x" * 50_000)
    noise, cap = random.Random(1), 20_000
    for run in range(2):
        with closing(Folder(tmp_path, cap)) as folder:
            for number in range(100 * run, 100 * run + 100):
                folder.append("requests", f'{{"n": {number}, "noise": "{noise.randbytes(400).hex()}"}}\n'.encode())
                assert sum(path.stat().st_size for path in tmp_path.glob("*.gz")) <= cap
    kept = [record["n"] for record in records(tmp_path)]
    assert kept == list(range(kept[0], 200))
    assert len(kept) > 30
    assert len(list(tmp_path.glob("*.gz"))) > 5
    assert (tmp_path / "server.log").stat().st_size == 50_000


def test_a_write_that_fails_halfway_leaves_the_file_valid(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(Folder(tmp_path, 10**6)) as folder:
        folder.append("requests", b"1\n")
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            with pytest.raises(OSError, match="File too large"):
                folder.append("requests", os.urandom(1000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        folder.append("requests", b"2\n")
    assert written(tmp_path) == "1\n2\n"


def test_files_that_are_moved_away_are_not_missed(tmp_path):
    with closing(Folder(tmp_path / "out", 10**6)) as folder:
        folder.append("requests", b"1\n")
        (tmp_path / "out").rename(tmp_path / "shipped")
        folder.append("requests", b"2\n")
    assert (written(tmp_path / "shipped"), written(tmp_path / "out")) == ("1\n", "2\n")


def test_two_recorders_cannot_share_a_folder(tmp_path):
    with closing(Folder(tmp_path, 10**6)), pytest.raises(LlmortemError, match="Another recorder"):
        Folder(tmp_path, 10**6)


@run_async
async def test_a_full_disk_drops_records_and_run_says_how_many(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    async with recorded(replying(answer()), tmp_path / "in") as setup:
        with monkeypatch.context() as patch:
            patch.setattr(Folder, "append", full)
            assert [(await setup.client.post(CHAT, json=QUESTION)).status for _ in range(3)] == [200] * 3
            await until(lambda: setup.recorder.writer.dropped == 3)
        await setup.client.post(CHAT, json=QUESTION)
    assert "Dropping records (No space left on device)" in caplog.text
    rows = analyse(tmp_path / "lake", tmp_path / "in")
    assert rows("select count(*) from requests") == [(1,)]
    assert rows("select reason from rejects") == [
        ("the recorder dropped 3 requests before this line (No space left on device), so counts are too low",)
    ]


@run_async
async def test_a_disk_that_hangs_delays_no_request_and_holds_bounded_memory(tmp_path, monkeypatch):
    is_writing, may_write, append = threading.Event(), threading.Event(), Folder.append

    def hanging(*arguments):
        is_writing.set()
        may_write.wait()
        append(*arguments)

    monkeypatch.setattr(Folder, "append", hanging)
    monkeypatch.setattr("llmortem.record.writer._MOST_WAITING_BYTES", 20_000)
    async with recorded(replying(answer()), tmp_path) as setup:
        try:
            await setup.client.post(CHAT, json=QUESTION)
            await until(is_writing.is_set)
            assert [(await setup.client.post(CHAT, json=QUESTION)).status for _ in range(49)] == [200] * 49
        finally:
            may_write.set()
    lines = records(tmp_path)
    kept, dropped = sum("url" in line for line in lines), sum(line.get("dropped_records", 0) for line in lines)
    assert (kept + dropped, dropped) == (50, setup.recorder.writer.dropped)
    assert kept <= 10


@run_async
async def test_a_page_that_is_no_scrape_is_left_out_with_one_warning(tmp_path, caplog):
    pages = ["<html>", "<html>", "vllm:num_requests_running 1.0\n"]

    async def handler(request):
        return web.Response(text=pages.pop(0) if len(pages) > 1 else pages[0])

    async with recorded(handler, tmp_path, scrape_interval_s=0.01):
        await until(lambda: len(pages) == 1)
    assert set(written(tmp_path, "metrics").splitlines()[1::2]) == {"vllm:num_requests_running 1.0"}
    assert caplog.text.count("not Prometheus text") == 1
