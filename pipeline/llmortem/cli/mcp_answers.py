"""What the MCP server's tools answer. These run in a worker process, and give what the commands print as JSON."""

import io
import json
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmortem.cli import explain, incidents, plan, triage
from llmortem.cli.options import open_project
from llmortem.errors import LlmortemError
from llmortem.present.render.table import Format, print_tuples

MOST_ROWS = 200
_LONGEST_ANSWER = 40_000
# The most items of a list and characters of a text, in each try at making an answer fit.
_LIMITS = ((MOST_ROWS, 8000), (MOST_ROWS, 1000), (50, 1000), (25, 400), (10, 200), (3, 100))


def bounded(work: Callable[..., Any], *arguments: Any) -> tuple[Any, bool]:
    """The answer, and whether it had to be cut."""
    whole = work(*arguments)
    for limits in _LIMITS:
        if len(json.dumps(cut := _shortened(whole, *limits), ensure_ascii=False)) <= _LONGEST_ANSWER:
            return cut, cut != whole
    raise LlmortemError("The answer is too large. Ask for fewer columns.")


def _shortened(value: Any, items: int, characters: int) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(inner, items, characters) for key, inner in value.items()}
    if isinstance(value, list):
        return [_shortened(inner, items, characters) for inner in value[:items]]
    return f"{value[:characters]}…" if isinstance(value, str) and len(value) > characters else value


def _printed(command: Callable[..., None], *arguments: Any, **options: Any) -> Any:
    with redirect_stdout(io.StringIO()) as output:
        command(*arguments, **options)
    return json.loads(output.getvalue())


@dataclass(frozen=True)
class Answers:
    lake: Path
    config: Path | None

    def incidents(
        self, only_open: bool, since: str | None, until: str | None, server: str | None, cause: str | None
    ) -> Any:
        rows = _printed(
            incidents.incidents, since, until, server, cause, only_open, Format.json, self.lake, self.config
        )
        return [
            {key: value for key, value in row.items() if value is not None} for row in rows[:: 1 if only_open else -1]
        ]

    def explain(self, id_: str) -> Any:
        return _printed(explain.explain, id_, explain.ExplainFormat.json, self.lake, self.config)

    def triage(self, text: str) -> Any:
        with tempfile.TemporaryDirectory(prefix="llmortem-") as folder:
            (path := Path(folder) / "text").write_text(text, encoding="utf-8", errors="replace")
            return _printed(triage.triage, [str(path)], triage.TriageFormat.json, self.config)

    def compare(self, before: str | None, after: str | None, at: str | None, server: str | None) -> Any:
        from llmortem.cli.compare_sides import SidesAsked
        from llmortem.compare.result import TOLERANCE
        from llmortem.present.views.comparison import comparison_json

        if bool(before) != bool(after) or (before and at):
            raise LlmortemError("Give both `before` and `after`, or `at`, or none of them.")
        asked = SidesAsked(*open_project(self.lake, self.config), TOLERANCE, server, None)
        results = asked.in_lake(before, after) if before and after else asked.at(at) if at else asked.last_rollouts()
        return [comparison_json(result) for result in results]

    def plan(
        self,
        traffic: float,
        replicas: int | None,
        settings: list[str] | None,
        deployment: str | None,
        since: str | None,
        until: str | None,
    ) -> Any:
        options = {"deployment": deployment, "since": since, "until": until, "lake": self.lake, "config": self.config}
        return _printed(plan.plan, traffic, replicas, settings, format=plan.PlanFormat.json, **options)

    def schema(self, table: str | None) -> Any:
        from llmortem.cli.sql_library import list_columns, list_macros, list_tables

        if table:
            return list_columns(table).to_pylist()
        return {"tables": list_tables().to_pylist(), "macros": list_macros().to_pylist()}

    def sql(self, query: str) -> Any:
        from llmortem.lake.confined import select_confined

        names, rows = select_confined(open_project(self.lake, self.config)[0], query, MOST_ROWS + 1)
        return _printed(print_tuples, names, rows, Format.json)
