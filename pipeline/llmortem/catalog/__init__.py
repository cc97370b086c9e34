"""What llmortem knows, as data: causes, their signatures and advice, and the engines' flags.

It imports no lake, settings or Dagster. docs/catalogue.md tells how to add an entry.
"""

from llmortem.catalog.loader import CAUSES
from llmortem.catalog.model import Cause
from llmortem.catalog.run import Run

__all__ = ["CAUSES", "Cause", "Run"]
