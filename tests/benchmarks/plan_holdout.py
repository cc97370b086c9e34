"""How well `plan` predicts hours that it was not fitted on: `python -m tests.benchmarks.plan_holdout LAKE...`.

Each lake holds a week. The model is fitted on five days, and is given only the traffic of each later hour.
"""

import sys
from datetime import timedelta
from pathlib import Path
from statistics import mean, median
from zoneinfo import ZoneInfo

from llmortem.lake.catalog import open_views
from llmortem.lake.notes import Notes
from llmortem.lake.store import Lake
from llmortem.plan.planner import Planner, forecaster_of
from llmortem.plan.selection import rows
from llmortem.plan.tuning import Observed
from llmortem.settings import Settings

HOUR = timedelta(hours=1)
OBSERVED = {"latency_mean_s": "latency_s", "ttft_mean_s": "ttft_s", "token_time_mean_s": "token_time_s"}


def held_out_hours(history):
    """Each hour's figures as (name, predicted range, observed value)."""
    split_at = history.since.replace(minute=0, second=0) + timedelta(days=5)
    forecaster = forecaster_of(history.between(history.since, split_at))
    for index in range((history.until - split_at) // HOUR):
        hour = history.between(split_at + index * HOUR, split_at + (index + 1) * HOUR)
        if hour.blocks.height:
            predicted, seen = (
                forecaster.predict(traffic=forecaster.traffic_of(hour, 4000)),
                Observed.in_steps(hour.steps),
            )
            for name, field in OBSERVED.items():
                if predicted.figures[name].value and getattr(seen, field):
                    yield name, predicted.figures[name], getattr(seen, field)


def main(lakes):
    for lake in lakes:
        with open_views(Lake(Path(lake))) as connection:
            planner = Planner(connection, Settings(), Notes(), ZoneInfo("UTC"))
            for deployment, (span, _) in planner.deployments(rows(connection, "extent").row(0)).items():
                results = list(held_out_hours(planner.history(deployment, span)))
                for name in OBSERVED:
                    pairs = [(figure, seen) for of, figure, seen in results if of == name]
                    error = median(abs(figure.value / seen - 1) for figure, seen in pairs)
                    held = mean(figure.low <= seen <= (figure.high or seen) for figure, seen in pairs)
                    print(f"{lake} {deployment} {name}: median error {error:.1%}, {held:.0%} of {len(pairs)} in range")


if __name__ == "__main__":
    main(sys.argv[1:])
