"""A report's figures as HTML, Markdown or JSON."""

import json
import re
from dataclasses import asdict
from datetime import UTC
from typing import Any
from zoneinfo import ZoneInfo

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from llmortem.present.render import charts
from llmortem.present.render.vega import time_ticks
from llmortem.present.report import fleet, grids, headline, summary, tiles
from llmortem.present.report.clock import Clock
from llmortem.present.report.model import Report
from llmortem.text import words
from llmortem.text.escaping import markdown_block, markdown_text, plain

_ROLES = {
    "consequence": "Consequence", "against": "Against", "missing": "Not in the data",
    "overruled": "For the overruled diagnosis",
}  # fmt: skip
_CODE = re.compile(r"`([^`\n]+)`")
_BARE_FLAG = re.compile(r"`[^`\n]+`|(?<![\w-])(--[a-z][\w-]*|[A-Z]+_[A-Z_]+=\w+|vllm:\w+)")
_LINK = re.compile(r"https?://[^\s<>\"'`\\|]+")


class _Markdown(str):
    """Text that is already safe to place in Markdown."""


def as_json(report: Report) -> str:
    return (
        json.dumps(asdict(report), default=lambda at: at.astimezone(UTC).isoformat(), indent=1, allow_nan=False) + "\n"
    )


def as_html(report: Report) -> str:
    def advice(text: str) -> Markup:
        parts = enumerate(_split_code(text))
        return Markup().join(Markup("<code>%s</code>") % part if odd % 2 else escape(part) for odd, part in parts)

    def link(text: str) -> Markup:
        text = plain(text)
        return Markup('<a href="{0}" rel="noreferrer">{0}</a>').format(text) if _LINK.fullmatch(text) else escape(text)

    def shown(value: Any) -> Any:
        return value if isinstance(value, Markup) else plain(str(value))

    return _render("report.html", report, {"advice": advice, "link": link}, autoescape=True, finalize=shown)


def as_markdown(report: Report) -> str:
    def advice(text: str) -> _Markdown:
        parts = enumerate(_split_code(text))
        return _Markdown("".join(f"`{part}`" if odd % 2 else _spaced(part) for odd, part in parts))

    def link(text: str) -> str:
        return _Markdown(f"<{plain(text)}>") if _LINK.fullmatch(text) else text

    def shown(value: Any) -> str:
        return value if isinstance(value, _Markdown) else markdown_text(str(value))

    filters = {"advice": advice, "link": link, "block": lambda text: _Markdown(markdown_block(text)), "safe": _Markdown}
    return re.sub(r"\n*\Z", "\n", _render("report.md", report, filters, autoescape=False, finalize=shown), count=1)


def _split_code(text: str) -> list[str]:
    """Prose and code by turns. A bare flag, variable or metric counts as code, so that it is not hyphenated."""
    marked = _BARE_FLAG.sub(lambda found: f"`{found[1]}`" if found[1] else found[0], " ".join(plain(text).split()))
    return _CODE.split(marked)


def _spaced(text: str) -> str:
    return " " * text.startswith(" ") + markdown_text(text) + " " * (text.endswith(" ") and text != " ")


def _render(template: str, report: Report, filters: dict[str, Any], **escaping: Any) -> str:
    """Every value that a template prints passes through `finalize`, so none can be left unescaped by oversight."""
    loader = PackageLoader("llmortem.present.render")
    environment = Environment(
        loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, **escaping
    )
    environment.filters |= filters
    clock = Clock(ZoneInfo(report.timezone), has_seconds=report.step_s <= 60)
    return environment.get_template(template).render(
        report=report,
        clock=clock,
        charts=charts,
        grids=grids,
        summary=summary,
        headline=headline,
        tiles=tiles.tiles(report),
        fleet=fleet,
        time_ticks=time_ticks,
        words=words,
        roles=_ROLES,
    )
