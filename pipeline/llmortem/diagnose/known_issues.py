from llmortem.catalog import CAUSES, Run
from llmortem.catalog.model import KnownIssue


def known_issues(cause: str, run: Run) -> list[KnownIssue]:
    return CAUSES[cause].known_issues_for(run)
