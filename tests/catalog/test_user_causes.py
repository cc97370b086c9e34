import pytest

from llmortem.catalog import CAUSES
from llmortem.errors import LlmortemError
from llmortem.settings import load_settings
from tests.lakes import analyse
from tests.telemetry import Log

LICENCE = """
family = "Start-up"
title = "The plugin's licence has run out"
mechanism = "Our plugin checks its licence at start."
fix = "Renew it."
takes_server_down = true

[[signature]]
id = "expired"
message = 'LicenceError: seat (?P<seat>\\w+) expired'

[[signature.advice]]
text = "Renew seat {seat}, and restart on {flag.port}."
"""
ADDED = """
[[signature]]
id = "plugin_pool"
message = "PoolError: no device memory"
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "causes").mkdir()
    (tmp_path / "llmortem.toml").write_text('cause_folders = ["causes"]')
    yield tmp_path
    CAUSES.use_folders([])


def crash(folder, error):
    return Log().launch(port=9000).stats(10, 60).crash(60, error).save(folder / "server.log")


def test_a_users_file_adds_a_cause_to_a_lake_that_was_already_diagnosed(project):
    log = crash(project, "LicenceError: seat a7 expired")
    assert analyse(project / "lake", log)("select cause from incidents") == [("engine_bug",)]
    (project / "causes/licence_expired.toml").write_text(LICENCE)
    sql = analyse(project / "lake", log, settings=load_settings(project / "llmortem.toml"))
    assert sql("select cause, next_step from incidents") == [
        ("licence_expired", "Renew seat a7, and restart on --port (now 9000).")
    ]


def test_a_file_named_after_a_built_in_cause_adds_to_it(project):
    (project / "causes/gpu_oom.toml").write_text(ADDED)
    settings = load_settings(project / "llmortem.toml")
    sql = analyse(project / "lake", crash(project, "PoolError: no device memory"), settings=settings)
    assert sql("select cause from incidents") == [("gpu_oom",)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (LICENCE.replace("title", "titel"), "unknown field `titel`"),
        (LICENCE.replace("expired'", "(expired'"), "the signature expired has a broken pattern"),
        ("family = ", "not valid TOML"),
    ],
)
def test_a_broken_file_is_named_with_its_fault(project, text, words):
    (project / "causes/licence_expired.toml").write_text(text)
    with pytest.raises(LlmortemError, match=rf"licence_expired\.toml.*{words}"):
        load_settings(project / "llmortem.toml")
