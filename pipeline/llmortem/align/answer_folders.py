"""An evaluation saves each answer, or each task's few answers, in a folder of its own. Those folders are no servers."""

import re
from collections import defaultdict
from statistics import median

import polars as pl

_ITEM_FOLDER = re.compile(
    r"(?i)(?:task|seed|sample|example|item|problem|question|prompt|trial|attempt|episode|rollout|answer|response"
    r"|request|conversation|session|turn|step|case|instance_id)[-_=. ]?(?:\d+|[0-9a-f-]{8,})"
)
_SERVER_FOLDER = re.compile(r"(?i)(?:.*[-_])?(?:replica|pod|node|host|server|gpu|worker|vllm)(?:[-_\d].*)?")
# Fewer folders than this, or fuller ones, are more likely the settings or the replicas that someone compares.
_LEAST_FOLDERS, _MOST_REQUESTS = 6, 10


def gather_answers(segments: pl.DataFrame) -> pl.DataFrame:
    """Take such folders out of the `home` of client records. The `stem` then keeps the models apart."""
    is_answer = pl.col("role") == "requests"
    answers = segments.filter(is_answer)
    if answers.is_empty():
        return segments
    server_homes = segments.filter(pl.col("role").is_in(["log", "metrics", "spans"]))["home"].unique()
    server_folders = {folder for home in server_homes for folder in _folders(home)}
    traces = answers.group_by("home", "model").agg(pl.col("rows").sum()).rows()
    siblings: dict[tuple[str, str | None], dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for home, model, requests in traces:
        for folder in _folders(home):
            siblings[folder.rpartition("/")[0], model][folder] += requests
    numerous = {
        folder
        for sizes in siblings.values()
        if len(sizes) >= _LEAST_FOLDERS and median(sizes.values()) <= _MOST_REQUESTS
        for folder in sizes
    }

    def tells_servers_apart(folder: str) -> bool:
        name = folder.rpartition("/")[2]
        is_item = _ITEM_FOLDER.fullmatch(name) or (folder in numerous and not _SERVER_FOLDER.fullmatch(name))
        return folder in server_folders or not is_item

    gathered = {
        home: "/".join(folder.rpartition("/")[2] for folder in _folders(home) if tells_servers_apart(folder))
        for home, _, _ in traces
    }
    moved = {home: new for home, new in gathered.items() if new != home}
    is_moved = is_answer & pl.col("home").is_in(list(moved))
    model = pl.col("model").min().over("source")
    return segments.with_columns(
        home=pl.when(is_moved).then(pl.col("home").replace(moved)).otherwise("home"),
        stem=pl.when(is_moved).then(pl.concat_str("stem", model, separator=" ", ignore_nulls=True)).otherwise("stem"),
    )


def _folders(home: str) -> list[str]:
    """Each folder on the way to it, as a whole path."""
    parts = home.split("/")
    return ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
