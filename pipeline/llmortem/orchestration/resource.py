"""The resource that every asset takes: a `Batch`, which holds the lake's lock for the length of a run."""

import gc
import os
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
from pydantic import Field

from llmortem.batch import Batch, open_batch
from llmortem.lake.store import Lake
from llmortem.orchestration.history import LAKE_TAG
from llmortem.orchestration.notifications import notifying
from llmortem.settings import CONFIG_NAME, Settings, load_settings


def find_settings() -> Settings:
    """From $LLMORTEM_CONFIG, else from llmortem.toml in the working folder, in $DAGSTER_HOME or beside it."""
    home = Path(os.environ.get("DAGSTER_HOME", "."))
    candidates = (folder / CONFIG_NAME for folder in (Path(), home, home.parent))
    return load_settings(None if os.environ.get("LLMORTEM_CONFIG") else next(filter(Path.exists, candidates), None))


class BatchResource(dg.ConfigurableResource[Batch]):
    """The lake of llmortem.toml, locked for the length of a run."""

    wait_s: float = Field(default=6 * 3600, description="How long to wait while another run is writing to the lake.")

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Generator[Batch, None, None]:
        # As in the command: a batch makes millions of objects, and searching them for garbage is wasted time.
        gc.set_threshold(100_000)
        settings = find_settings()
        lake = Lake(Path(settings.lake))
        _tag_run(context, lake)
        with (
            notifying(context, lake, settings) as problems,
            open_batch(lake, settings, [], wait_s=self.wait_s, may_spawn=True) as batch,
        ):
            if context.log:
                batch.progress = context.log.info
            try:
                yield batch
            finally:
                _tag_run(context, lake)
            problems += batch.ingested.problems


def _tag_run(context: dg.InitResourceContext, lake: Lake) -> None:
    if context.instance and context.run:
        context.instance.add_run_tags(context.run.run_id, {LAKE_TAG: str(lake.root)})
