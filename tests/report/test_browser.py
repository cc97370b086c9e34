"""The HTML report in a real browser."""

import shutil
from zoneinfo import ZoneInfo

import pytest

from llmortem.present.render.report import as_html
from llmortem.present.report.build import measure
from llmortem.present.report.period import iso_week
from llmortem.settings import Settings
from tests.report.fleet import MARKUP

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
def test_the_page_draws_its_charts_fetches_nothing_and_shows_markup_as_text(fleet_lake, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    file = tmp_path / "report.html"
    file.write_text(as_html(measure(fleet_lake, Settings(), iso_week("2026-W52", ZoneInfo("UTC")))), encoding="utf-8")
    fetched, complaints = [], []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page(offline=True)
        page.on("request", lambda request: fetched.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda happening: complaints.append(str(happening)))
        page.goto(file.as_uri())

        assert (fetched, complaints) == ([file.as_uri()], [])
        assert page.locator("script, img").count() == 0
        assert page.locator("pre").inner_text() == MARKUP.replace("\x1b", "\\x1b")

        charts = page.locator("figure svg").all()
        assert len(charts) == 4
        for chart in charts:
            assert max(line.bounding_box()["width"] for line in chart.locator(".mark-line path").all()) > 300
        for title in ("KV cache in use", "grammar rejected", "Malformed answers", "All failed requests"):
            assert title in charts[1].text_content()
        bands = [band.bounding_box() for band in charts[1].locator(".mark-rect path").all()]
        assert len(bands) == 4
        assert len({(round(band["x"]), round(band["width"])) for band in bands}) == 1, "the panels share one time axis"

        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert charts[1].locator(".role-axis-label text").last.bounding_box()["height"] >= 9
