"""Matches a run against the upstream reports in known_issues.toml."""

import re
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import Field

from llmortem.diagnose.run import Run, parse_version
from llmortem.settings import CauseId, SettingsTable, load_toml


class KnownIssue(SettingsTable):
    cause: CauseId
    certainty: Literal["confirmed by a maintainer", "suspected"]
    url: str
    advice: str
    engine: str = "vllm"
    architecture: str = ""
    settings: dict[str, str] = Field(default_factory=dict)
    since: str = "0.2"
    before: str = "999.0"

    def fits(self, run: Run) -> bool:
        names = " ".join(str(run.get(name) or "") for name in ("architecture", "model", "served_model_name"))
        since, before = parse_version(self.since) or (), parse_version(self.before) or ()
        return (
            (run.get("engine") or "vllm") == self.engine
            and re.search(self.architecture, names) is not None
            and all(run.get(name) and re.search(pattern, str(run.get(name))) for name, pattern in self.settings.items())
            and (run.version is None or since <= run.version < before)
        )


class _File(SettingsTable):
    issue: list[KnownIssue]


@cache
def _issues() -> list[KnownIssue]:
    return load_toml(Path(__file__).with_suffix(".toml"), _File).issue


def known_issues(cause: str, run: Run) -> list[KnownIssue]:
    return [issue for issue in _issues() if issue.cause == cause and issue.fits(run)]
