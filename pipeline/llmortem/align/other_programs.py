"""A copy of a cluster's logs has its controllers' and databases' too. Their errors are not a server's."""

import re

import polars as pl

from llmortem.align.names import is_pod_name
from llmortem.align.streams import with_path
from llmortem.text.names import CLUSTER_PROGRAMS
from llmortem.text.origins import read_origin

_OTHER_PROGRAM = re.compile(rf"(?:^|-)(?:{CLUSTER_PROGRAMS})-")


def split_other_programs(segments: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The segments to place, and the logs of pods that are named as another program and show no engine."""
    logs = segments.filter(pl.col("role") == "log").group_by("stream")
    streams = logs.agg(pl.col("origin", "path").first(), pl.col("is_engine").any())
    pods = {
        id_: (with_path(read_origin(origin), path).name, is_engine) for id_, origin, path, is_engine in streams.rows()
    }
    engines = {pod for pod, is_engine in pods.values() if is_engine}
    others = [
        id_ for id_, (pod, _) in pods.items() if pod not in engines and is_pod_name(pod) and _OTHER_PROGRAM.search(pod)
    ]
    is_other = pl.col("stream").is_in(others if engines else [])
    return segments.filter(~is_other), segments.filter(is_other)
