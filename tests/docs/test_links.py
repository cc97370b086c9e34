"""What the README and the pages point to exists: pages, headings and files."""

import re

import pytest
import typer

from llmortem.cli.app import app
from tests.docs.pages import MANUAL, PAGES, ROOT

COMMANDS = typer.main.get_command(app).commands
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def links_in(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


@every_page
def test_links_lead_somewhere(page):
    assert [link for link in links_in(page) if not leads_somewhere(page, link)] == []


@every_page
def test_source_files_that_are_named_exist(page):
    paths = re.findall(r"`((?:[a-z_]+/)+[a-z_0-9]+\.(?:py|sql|toml))`", prose_of(page))
    folders = (ROOT, ROOT / "pipeline/llmortem")
    made_up = ("readers/traces/acme.py",)
    assert [path for path in paths if path not in made_up and not any((top / path).exists() for top in folders)] == []


def test_the_readme_lists_every_page_and_command():
    readme = MANUAL[0]
    assert {f"docs/{page.name}" for page in MANUAL[1:]} - set(links_in(readme)) == set()
    assert [name for name in COMMANDS if not re.search(rf"`(llmortem )?{name}\b", prose_of(readme))] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL) <= 22_000
