"""A secret in the error behind an incident stays out of its message."""

from typer.testing import CliRunner

from llmortem.cli.app import app
from tests.lakes import analyse
from tests.readers.samples import lines, stats

CRASH = (
    "EngineCore encountered a fatal error.",
    "Traceback (most recent call last):",
    '  File "/vllm/v1/engine/core.py", line 1, in step',
    "RuntimeError: cannot reach redis://default:ab/cdMadeUp1@cache:6379/0",
)


def test_a_urls_password_is_not_sent(tmp_path, hook):
    (log := tmp_path / "server.log").write_text(
        lines(stats(), *(f"ERROR 03-14 09:26:53 [core.py:1] {line}" for line in CRASH))
    )
    (settings := tmp_path / "llmortem.toml").write_text('lake = "lake"\n[[notify]]\nurl_env = "HOOK"\n')
    analyse(tmp_path / "lake", log)
    CliRunner().invoke(app, ["notify", "--config", str(settings)])
    (message,) = hook.take()
    assert "cache:6379" in message["message"]
    assert "MadeUp1" not in str(message)
