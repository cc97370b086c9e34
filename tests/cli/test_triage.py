"""`llmortem triage`, and what the verdict says of input that it could not use."""

import json
import os
import re
import tempfile

import pytest
from typer.testing import CliRunner

from llmortem.cli.app import app
from llmortem.errors import LlmortemError
from tests.lakes import command
from tests.telemetry import Log

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
PHOTO = b"\x89PNG\r\n\x1a\n" + bytes(range(32)) * 40


def triage(*paths):
    result = CliRunner().invoke(app, ["triage", *map(str, paths)], catch_exceptions=False)
    assert result.exit_code == 0
    return " ".join(result.stdout.split())


def test_a_paste_on_stdin_gets_the_whole_account_and_leaves_nothing(tmp_path):
    paste = Log().launch().stats(10, 50).crash(50, OOM).save(tmp_path / "server.log").read_text()
    (empty := tmp_path / "empty").mkdir()
    watched = {"TMPDIR": str(empty), "HOME": str(empty), "PYTHONPROFILEIMPORTTIME": "1"}
    done = command("triage", input=paste, cwd=empty, env=os.environ | watched)
    text = " ".join(done.stdout.split())
    assert done.returncode == 0
    for part in ("1. gpu_oom (confirmed)", "Tried to allocate 2.00 GiB", "[stdin:", " Fix ", " Confirm ", " No use "):
        assert part in text
    assert "llmortem explain" not in text
    assert list(empty.iterdir()) == []
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "polars" in imported
    assert not imported & {"dagster", "great_expectations", "pandas", "jinja2", "vl_convert"}


def test_an_unread_file_keeps_no_incidents_out_of_the_headline(tmp_path):
    Log().launch().stats(10, 50).save(tmp_path / "server.log")
    (tmp_path / ".DS_Store").write_bytes(PHOTO)
    assert triage(tmp_path).startswith("No incidents")
    (tmp_path / "worker.log").write_bytes(PHOTO)
    text = triage(tmp_path)
    assert text.startswith("Incomplete: 1 file could not be read")
    assert "No incidents" not in text and "worker.log]" in text


def test_a_failure_leaves_nothing_either(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    (tmp_path / "photo.png").write_bytes(PHOTO)
    with pytest.raises(LlmortemError, match=r"Nothing could be read. \S+photo.png"):
        triage(tmp_path / "photo.png")
    assert list(scratch.iterdir()) == []


def test_harmless_errors_are_listed_once_with_their_reason(tmp_path):
    log = Log().launch().stats(10, 50)
    for at in (20, 30, 40):
        log.say(at, "Failed to export traces to otel:4317, error code: StatusCode.UNAVAILABLE", "ERROR")
    text = triage(log.save(tmp_path / "server.log"))
    assert text.startswith("No incidents")
    assert "Errors judged harmless - “Failed to export traces to otel:4317" in text
    assert text.count("(3 times): Traces could not be exported. Serving is not affected.") == 1


def serving(path, *stretches):
    """Stretches of seconds, each with 1 request per second and this many running."""
    log, at = Log().launch(version="0.32.0"), 20
    for seconds, running in stretches:
        log.stats(at, at + seconds, running=lambda now, usual=running: usual + now // 10 % 3 - 1, generated=400)
        for moment in range(at, at + seconds):
            log.access(moment)
        at += seconds
    return log.save(path)


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(600, "It did not clearly slow down."), (60, "A slowdown could not have been found: there is only")],
)
def test_without_an_incident_it_gives_the_latency_and_whether_it_could_compare(tmp_path, seconds, words):
    text = triage(serving(tmp_path / "server.log", (seconds, 8)))
    assert text.startswith("No incidents")
    mean_s = re.search(r"Latency \d+ requests took about ([\d.]+) s on average, as estimated", text)[1]
    assert float(mean_s) == pytest.approx(8, rel=15 / seconds), "the first gauge has no requests beside it"
    assert words in text


def test_a_slowdown_of_two_replicas_is_told_once_with_its_cost(tmp_path):
    for pod in ("chat-0", "chat-1"):
        serving(tmp_path / f"{pod}.log", (600, 8), (300, 24))
    text = triage(tmp_path)
    assert text.startswith("1 incident on 2 servers")
    requests, each_s = re.search(r"Cost (\d+) requests took ([\d.]+) s longer on average", text).groups()
    assert (int(requests), float(each_s)) == pytest.approx((600, 16), rel=0.1)


def test_files_that_are_unread_for_one_reason_take_one_line(tmp_path):
    summary = {"completed": 400, "duration": 60.0, "mean_ttft_ms": 150.0, "mean_tpot_ms": 20.0, "backend": "vllm"}
    for number in range(12):
        (tmp_path / f"result-{number}.json").write_text(json.dumps(summary | {"num_prompts": 400 + number}))
    text = triage(tmp_path)
    assert text.count("`llmortem compare` reads two") == 1 and "result-0.json and 11 more" in text
    assert "no incident" not in text.lower()


def test_a_crash_is_found_behind_one_long_progress_bar(tmp_path):
    crash = Log().launch().stats(10, 50).crash(50, OOM).text()
    (tmp_path / "job.log").write_text("".join(f"\rLoading {n:05}" for n in range(150_000)) + "\n" + crash)
    assert "gpu_oom" in triage(tmp_path)
