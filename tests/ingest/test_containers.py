"""Compression, archives and encodings, and the limits on them."""

import bz2
import gzip
import io
import json
import lzma
import os
import sys
import tarfile
import tracemalloc
import zipfile
from types import SimpleNamespace

import pytest
import zstandard

from llmortem.ingest import source
from llmortem.readers.formats import InputFormat
from llmortem.settings import MIB
from tests.ingest.staging import Staging, staged
from tests.readers.samples import LOG, LOG_KINDS, chat, json_lines, lines, record, scrape, stats, stats_log

TEXT = lines(*LOG)
DATA = TEXT.encode()


def tar(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def zip_(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()


PACKED = {
    "gzip": gzip.compress(DATA),
    "gzip in two members": gzip.compress(DATA[:99]) + gzip.compress(DATA[99:]),
    "zstd in two frames": zstandard.compress(DATA[:99]) + zstandard.compress(DATA[99:]),
    "bz2": bz2.compress(DATA),
    "xz": lzma.compress(DATA),
    "tar.gz": gzip.compress(tar({"./logs/a": DATA})),
    "zip of a tar of a gzip": zip_({"a": tar({"b": gzip.compress(DATA)}), "__MACOSX/._a": b"\1"}),
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "two marked files joined": lines(*LOG[:1]).encode("utf-8-sig") + lines(*LOG[1:]).encode("utf-8-sig"),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": TEXT.encode("utf-16-be"),
    "broken bytes": DATA.replace(b"run_busy", b"\xff\xc3"),
    "carriage returns": DATA.replace(b"\n", b"\r"),
}


@pytest.mark.parametrize("packing", PACKED)
def test_packing_and_encoding_change_no_record(tmp_path, packing):
    lake = staged(tmp_path, PACKED[packing])
    assert lake.rows("logs", "line", "kind") == list(enumerate(LOG_KINDS, 1))
    assert [entry.status for entry in lake.entries().values()] == ["read"]


def test_standard_input_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(gzip.compress(DATA))))
    lake = Staging(tmp_path)
    lake.run("-")
    assert lake.rows("logs", "kind") == LOG_KINDS


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress, lzma.compress])
def test_a_cut_compressed_file_gives_its_start_and_a_reject(tmp_path, compress):
    packed = compress(stats_log(0, 3000).encode())
    lake = staged(tmp_path, packed[: len(packed) * 3 // 4])
    assert lake.rows("logs", "waiting")[:500] == list(range(500))
    assert "compressed data is damaged" in lake.rows("rejects", "reason")[-1]


def test_every_file_is_accounted_for_and_none_stops_the_others(tmp_path):
    lake = Staging(tmp_path)
    lake.write("server.log", DATA)
    (lake.inputs / "dangling").symlink_to("nowhere")
    os.mkfifo(lake.inputs / "pipe")
    others = {"empty": "", "notes.md": "Some notes.\n", "weights": bytes(range(256)), "package.json": '{"name": "a"}'}
    lake.read(others | {"bad.zip": b"PK\x03\x04 cut", "bad.gz": b"\x1f\x8b\x08 cut", "bad.parquet": b"PAR1 cut"})
    assert {name: entry.status for name, entry in lake.entries().items()} == {
        "server.log": "read",
        **dict.fromkeys(others, "skipped"),
        **dict.fromkeys(["dangling", "pipe", "bad.zip", "bad.gz", "bad.parquet"], "refused"),
    }
    assert all(entry.reason for entry in lake.entries().values() if entry.status != "read")
    assert lake.faults() == []


def test_a_fault_in_a_reader_costs_one_file_until_it_is_mended(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(source.FORMATS, "exposition", InputFormat(lambda chunk: 1 / 0))
        lake = Staging(tmp_path).read({"a": scrape(), "b": DATA})
    assert [entry.path for entry in lake.faults()] == [str(lake.inputs / "a")]
    assert lake.rows("logs", "kind") == LOG_KINDS
    lake.run()
    assert lake.rows("samples", "value") == [7, 0.969]


@pytest.mark.parametrize("pack", [tar, zip_])
def test_members_are_never_written_under_their_own_names(tmp_path, pack):
    lake = staged(tmp_path, pack({"../../out": DATA, str(tmp_path / "absolute"): scrape().encode()}))
    assert [entry.status for entry in lake.entries().values()] == ["read", "read"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["input", "lake"]
    assert not any((lake.lake.root / "scratch").iterdir())


def nested(data, depth):
    return nested(gzip.compress(data), depth - 1) if depth else data


@pytest.mark.parametrize(
    ("content", "limits", "name"),
    [
        (lambda: nested(DATA, 6), {}, "archive_depth"),
        (lambda: zstandard.compress(bytes(70 * MIB)), {}, "expansion_ratio"),
        (lambda: zip_({"a": bytes(70 * MIB)}), {"expansion_ratio": 100}, "expansion_ratio"),
        (lambda: json.dumps(chat("a" * 2 * MIB), indent=1), {"document_mib": 1}, "document_mib"),
    ],
)
def test_a_file_past_a_limit_is_refused_by_its_name(tmp_path, content, limits, name):
    (entry,) = staged(tmp_path, content(), limits=limits).entries().values()
    assert entry.status == "refused"
    assert f"limits.{name}" in entry.reason


@pytest.mark.parametrize("mib", [1.1, 60])
def test_a_line_past_the_limit_is_rejected_in_bounded_memory(tmp_path, mib):
    lake = Staging(tmp_path)
    lake.settings = lake.settings.model_validate({"limits": {"line_mib": 1}})
    lake.write("log", lines(stats(waiting=1), "a" * int(mib * MIB), stats(waiting=3)))
    tracemalloc.start()
    lake.run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * MIB
    assert lake.rows("logs", "line", "waiting") == [(1, 1), (3, 3)]
    assert lake.rows("rejects", "line", "reason") == [(2, "longer than the limit of 1 MiB (limits.line_mib)")]


@pytest.mark.parametrize("depth", [300, 200_000])
def test_json_past_the_depth_limit_is_rejected(tmp_path, depth):
    good = json_lines(record(response=chat()))
    lake = staged(tmp_path, good + '{"error":' * depth + "1" + "}" * depth + "\n" + good)
    assert lake.rows("requests", "line") == [1, 3]
    assert lake.rows("rejects", "line", "reason") == [
        (2, "JSON nested deeper than the limit of 200 levels (limits.json_depth)")
    ]


def test_a_prompt_of_a_million_tokens_is_real_use(tmp_path):
    prompt = "token " * 1_000_000
    log = f"INFO 03-14 09:26:53 [l.py:1] Received request a: prompt: '{prompt}', params: P(n=1, max_tokens=5)\n"
    trace = json_lines(record(request={"prompt": prompt, "max_tokens": 5}, response=chat()))
    lake = Staging(tmp_path).read({"log": log, "trace": trace})
    assert lake.rows("logs", "max_tokens") == lake.rows("requests", "max_tokens") == [5]


def test_a_json_document_may_have_more_lines_than_a_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_LINES", 10)
    lake = Staging(tmp_path, chunk_bytes=500).read({"a": json.dumps([chat(id_=id_) for id_ in "abc"], indent=1)})
    assert lake.rows("requests", "request_id") == ["a", "b", "c"]
