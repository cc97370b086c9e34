"""Lakes as earlier releases wrote them. The archives are never written again: later releases must open them."""

import tarfile
from pathlib import Path
from typing import NamedTuple

from tests.lakes import query

INCIDENTS = "select incident_id, cause, affected_requests from incidents order by started_at"


class OldLake(NamedTuple):
    name: str
    rows: dict
    incidents: list

    def unpack(self, folder):
        with tarfile.open(Path(__file__).with_name(f"{self.name}.tar.gz")) as archive:
            archive.extractall(folder, filter="data")
        return folder / "lake"


def row_counts(lake, names):
    counts = ", ".join(f"(select count(*) from {name})" for name in names)
    return dict(zip(names, query(lake, f"select {counts}")[0], strict=True))


# Written by commit 48f9911.
FIRST = OldLake(
    "format-1",
    {"files": 9, "rejects": 1, "sources": 8, "server_runs": 2, "model_tokens": 1, "log_events": 1006,
     "metric_samples": 13020, "engine_stats": 72, "requests": 303, "timeline": 54, "incidents": 3, "evidence": 17,
     "load_effects": 8, "failure_factors": 0, "run_changes": 0, "capacity_limits": 1, "checks": 19},
    [("5215d18c8c", "kv_cache_exhaustion", 0), ("5dd0869567", "numerical_corruption", 9),
     ("f298ca128c", "gpu_oom", 12)],
)  # fmt: skip
# Written by commit 0e46660, with `run --fail-on incident`.
SECOND = OldLake(
    "format-2",
    {"files": 9, "rejects": 0, "sources": 9, "server_runs": 3, "log_events": 1117, "metric_samples": 10850,
     "engine_stats": 107, "requests": 145, "timeline": 98, "signals": 93, "incidents": 3, "evidence": 21,
     "load_effects": 8, "checks": 40},
    [("dd96728b5a", "numerical_corruption", 12), ("51d0e4e03a", "gpu_oom", 17),
     ("0e5f4b6c10", "prefix_cache_collapse", None)],
)  # fmt: skip
# Written by commit e04e3c0, with `run --fail-on incident`.
THIRD = OldLake(
    "format-3",
    {"files": 9, "rejects": 0, "sources": 9, "server_runs": 3, "log_events": 1070, "metric_samples": 14322,
     "engine_stats": 128, "requests": 125, "timeline": 114, "signals": 110, "histograms": 576, "incidents": 3,
     "evidence": 19, "outcomes": 8, "load_effects": 8, "checks": 32},
    [("31042e5737", "numerical_corruption", 13), ("d54f0d1308", "gpu_oom", 18),
     ("c71d21665a", "prefix_cache_collapse", None)],
)  # fmt: skip
