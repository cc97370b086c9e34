"""`llmortem init`, the settings file that it writes, and `llmortem run` on those settings."""

import re
import tomllib
from pathlib import Path

import pytest

from llmortem.cli.settings_template import settings_template
from llmortem.settings import Settings, load_settings, section_type
from tests.lakes import command, query
from tests.operation.telemetry import EVE, write_noon


def test_the_file_as_written_holds_the_defaults(tmp_path):
    (tmp_path / "llmortem.toml").write_text(settings_template([]))
    assert load_settings(tmp_path / "llmortem.toml") == Settings(lake=str(tmp_path / "llmortem-lake"))


@pytest.mark.parametrize(("sources", "lake"), [([], None), (['/logs/"new" \\ café'], "/srv/lake")])
def test_every_key_has_an_example_that_is_valid(tmp_path, sources, lake):
    (tmp_path / "causes").mkdir()
    text = re.sub(r"(?m)^# (?=\[|\w+ = )", "", settings_template(sources, lake))
    (tmp_path / "llmortem.toml").write_text(text)
    assert [source.path for source in load_settings(tmp_path / "llmortem.toml").sources][:-1] == sources
    written = tomllib.loads(text)
    assert set(written) == set(Settings.model_fields)
    for key, value in written.items():
        if section := section_type(Settings, key):
            assert set(value[-1] if isinstance(value, list) else value) == set(section.model_fields)


def test_an_unknown_key_is_named(tmp_path):
    (tmp_path / "llmortem.toml").write_text('[[sources]]\npath = "."\nquiet_after_hour = 1\n')
    result = command("run", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (
        1,
        "llmortem: llmortem.toml:3: unknown key sources.quiet_after_hour. Did you mean quiet_after_hours?\n",
    )


def test_init_keeps_files_that_exist(tmp_path):
    (tmp_path / "llmortem.toml").write_text("# mine")
    assert f"Kept {tmp_path}/llmortem.toml" in command("init", cwd=tmp_path).stdout
    assert (tmp_path / "llmortem.toml").read_text() == "# mine"
    checkout = Path(__file__).parents[2] / "dagster_home/dagster.yaml"
    assert (tmp_path / "dagster_home/dagster.yaml").read_text() == checkout.read_text()


def test_a_run_without_paths_reads_the_sources_that_it_can(tmp_path):
    write_noon(tmp_path / "in", EVE)
    assert "llmortem init" in command("run", cwd=tmp_path).stderr
    command("init", "site", "--source", "in", "--source", "unmounted", cwd=tmp_path)
    result = command("run", "--config", tmp_path / "site/llmortem.toml", cwd="/")
    assert "numerical_corruption" in result.stdout
    assert "Quiet sources" in result.stdout
    assert result.returncode == 1
    assert f"{tmp_path}/unmounted does not exist" in result.stderr.splitlines()[-1]
    assert query(tmp_path / "site/llmortem-lake", "select count(*) > 0, bool_and(passed) from checks") == [(True, True)]
