"""What container runtimes, schedulers and log shippers put around a log line.

A wrapper is one pattern. Its named groups may give the line a `stamp` (with a zone), a `local_stamp` (without one),
a `syslog_stamp` (without a year either), an `origin` (pod, service or host) with its `namespace` and `container`, a
`unit`, a `task` or a `prefix` of unknown meaning, and may mark it as `partial`.
A prefix that proves nothing alone also matches the start of the line that it wraps, as `inner`.
Wrappers nest in any order.
"""

import json
import re
from typing import Any

import polars as pl

from llmortem.readers.base import WALL_TIME
from llmortem.readers.json_columns import transform
from llmortem.readers.logs.forms import matching, with_forms, with_own_forms
from llmortem.readers.times import ISO_TIME, ISO_ZONE, epoch_instant, iso_instants, plausible
from llmortem.text.origins import SEPARATOR, log_origin
from llmortem.text.patterns import widened
from llmortem.times.instants import STAND_IN_YEAR

# Only the kernel has no pid. Without one, any stamped line that begins `CUDA error:` would pass for a host and a unit.
_SYSLOG_TAG = r"(?:(?P<origin>[\w.-]+)\ )?(?P<unit>[\w.@/-]+)\[\d+\]:(?:\ |$)"
_KERNEL_TAG = r"(?P<origin>[\w.-]+)\ (?P<unit>kernel):(?:\ |$)"
_VLLM_START = r"(?P<inner>\([^()]*?\ pid=\d|(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\ \d\d-\d\d\ \d)"
_BARE_OUTPUT = (
    r"(?P<inner>Traceback\ \(|\ \ File\ \x22|\ {4}|\[rank\d|INFO:\ \ |[\w.]*Error:|During\ handling|The\ above\ exc|$)"
)
_WORD = r"[^\s'\x22`()%]"
_SYSLOG_TIME = r"(?P<syslog_stamp>[A-Z][a-z]{2}\ [\ \d]\d\ \d\d:\d\d:\d\d)(?:\.\d+)?"
PREFIXES = {
    "cri": rf"(?P<stamp>{ISO_TIME}{ISO_ZONE})\ (?P<stream>std(?:out|err))\ (?:F|(?P<partial>P))(?:\ |$)",
    "journald-iso": rf"(?P<stamp>{ISO_TIME}{ISO_ZONE})\ {_SYSLOG_TAG}",
    "journald-iso kernel": rf"(?P<stamp>{ISO_TIME}{ISO_ZONE})\ {_KERNEL_TAG}",
    "logcli": rf"""(?P<stamp>{ISO_TIME}{ISO_ZONE})\ \{{(?P<labels>(?:\w+="[^"]*",?\ ?)*)\}}\ +""",
    "aws logs tail": rf"(?P<stamp>{ISO_TIME}{ISO_ZONE})\ [\w.-]+/[\w.-]+/(?P<origin>[\da-f]{{32}})(?:\ |$)",
    "grafana": r"(?P<local_stamp>\d{4}-\d\d-\d\d\ \d\d:\d\d:\d\d\.\d{3})\t",
    "timestamps with a stream's level": rf"(?P<stamp>{ISO_TIME}{ISO_ZONE})\ \[[A-Z]{{4,7}}\]\ {_BARE_OUTPUT}",
    "timestamps": rf"(?:\d{{13}}\t)?\[?(?P<stamp>{ISO_TIME}{ISO_ZONE})\]?(?:[\ \t]|$)",
    "journald": rf"{_SYSLOG_TIME}\ {_SYSLOG_TAG}",
    "journald kernel": rf"{_SYSLOG_TIME}\ {_KERNEL_TAG}",
    "ts": rf"{_SYSLOG_TIME}\ {_VLLM_START}",
    "local time": rf"\[?(?P<local_stamp>{ISO_TIME})\]?\ {_VLLM_START}",
    "docker desktop": rf"(?P<local_stamp>{ISO_TIME})\ (?:\|\ )?{_BARE_OUTPUT}",
    "time of day": rf"\d\d:\d\d:\d\d\ {_BARE_OUTPUT}",
    "fluent-bit file": r"[\w.-]+:\ \[(?P<epoch>\d{10}\.\d+),\ (?P<inner>\{)",
    "stern": r"(?:(?P<namespace>[a-z][a-z\d-]*)\ )??(?P<origin>[a-z][a-z\d]*-[a-z\d.-]+)\ "
    r"(?P<container>[a-z][a-z\d-]*)\ (?P<inner>\([^()]*?\ pid=\d|[A-Z]{4,8}:?\ [\ \d])",
    "grep": r"(?P<prefix>[\w./-]+)\.(?:log|out)(?::\d+)?:",
    "torchrun": r"\[default(?P<task>\d+)\]:",
    "mpirun": r"\[\d+,(?P<task>\d+)\]<std(?:out|err)>:",
    "kubectl-prefix": r"\[pod/(?P<origin>[^/\]\ ]+)/(?P<container>[^\]\ ]+)\](?:\ |$)",
    "compose": r"(?P<origin>[A-Za-z][\w.-]*)\ +\|(?:\ |$)",
    "indented": r"\ (?P<inner>\(\w+\ pid=\d)",
    "slurm": r"\ {0,3}(?P<task>\d{1,4}):(?:\ |$)",
    # Any other prefix of a few words, if they are not prose and do not open a header or a quotation.
    "unknown": rf"(?P<unknown>\ +\|\ |(?:[a-z][\w.-]*[\ \t]+){{0,2}}(?:[a-z][\w.-]*?)?[\d|/\[<]{_WORD}*[\ \t]+"
    rf"(?:{_WORD}+[\ \t]+){{0,4}}?)"
    r"(?P<inner>\([A-Z]\w+\ pid=\d+\)|(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\ \d\d-\d\d\ \d\d:\d\d:\d\d\ \[?\w+\.py:)",
}
PREFIXES = {name: "^" + pattern.replace(r"\ ", " ") for name, pattern in PREFIXES.items()}
_ANY_WRAPPER = "|".join([r"^\{", *(p.replace("(?P<", f"(?P<w{n}") for n, p in enumerate(PREFIXES.values()))])
FILE_LINES = 1 << 40
"""Logs that are read together have their line numbers this far apart."""
MAX_LAYERS = 4
_LABEL = re.compile(r'(\w+)="([^"]*)"')

# docker json-file and Fluent Bit use `log`, logcli `line`, journald `MESSAGE`, Google Cloud `textPayload`,
# and Python's JSON formatters `message`.
TEXT_KEYS = ("log", "line", "MESSAGE", "message", "msg", "textPayload")
# DuckDB takes names that differ only in case for duplicates, so journald's key is renamed before it is read.
_TEXT_FIELDS = tuple(key for key in TEXT_KEYS if key != "MESSAGE")
TIME_KEYS = ("time", "@timestamp", "timestamp", "ts", "__REALTIME_TIMESTAMP", "date", "asctime")
_JSON_FIELDS: dict[str, Any] = {
    **dict.fromkeys((*_TEXT_FIELDS, *TIME_KEYS), "VARCHAR"),
    **dict.fromkeys(("stream", "_p", "logtag", "_HOSTNAME", "SYSLOG_IDENTIFIER", "levelname", "level"), "VARCHAR"),
    **dict.fromkeys(("name", "processName", "process", "exc_info"), "VARCHAR"),
    "kubernetes": dict.fromkeys(("pod_name", "namespace_name", "container_name"), "VARCHAR"),
    "labels": dict.fromkeys(("pod", "instance", "namespace", "cluster", "container"), "VARCHAR"),
    "resource": {"labels": dict.fromkeys(("pod_name", "namespace_name", "cluster_name", "container_name"), "VARCHAR")},
}
_ADDED: dict[str, Any] = {
    "stamp": WALL_TIME, "stamp_clock": pl.String, "origin": pl.String, "unit": pl.String, "is_partial": pl.Boolean,
    "json_level": pl.String, "json_logger": pl.String, "json_process": pl.String, "stream": pl.String,
    "unknown": pl.String, "prefix": pl.String,
}  # fmt: skip
_LEVELS = {"WARN": "WARNING", "FATAL": "CRITICAL"}
_BYTE_VALUES = r'"MESSAGE" ?: ?\[ ?([0-9]{1,3}(?:, ?[0-9]{1,3})*) ?\]'
COLOUR = r"\x1b\[[0-9;?]*[A-Za-z]"
# Copying from a terminal, and syslog, drop the escape character, blank it or spell it out.
MANGLED_COLOUR = r"(?:\^\[|␛|#033|�|\\(?:x1b|u001b|033)| )?\[\d{1,2}(?:;\d{1,2})?m"
PROCESS_PREFIX = r"(?:\([^()]*?(?:\(\S*\))? pid=\d+(?:, ip=[^)]+)?\) ?)"


def unwrap(lines: pl.DataFrame) -> pl.DataFrame:
    """Lines without their wrappers, with what those said. A line that a runtime split is whole again."""
    lines = lines.with_columns(
        *(pl.lit(None, dtype).alias(name) for name, dtype in _ADDED.items() if name not in lines.columns),
        last_line=pl.col("last_line" if "last_line" in lines.columns else "line"),
    )
    json_start = rf'^{PROCESS_PREFIX}*\{{\s*"'
    may_be_wrapped = widened(f"{_ANY_WRAPPER}|{json_start}|^{MANGLED_COLOUR}")
    for _ in range(MAX_LAYERS):
        # Forms are found once, under the wrappers that most lines have.
        sample = lines["text"].gather_every(lines.height // 100 + 1)
        if "form" not in lines and 2 * sample.str.contains(may_be_wrapped).sum() < len(sample):
            lines = with_forms(lines)
        is_wrapped = matching(lines, "text", may_be_wrapped)
        if not is_wrapped.any():
            break
        lines = with_own_forms(lines, is_wrapped.arg_true())
        done, rest = [lines.filter(~is_wrapped)], lines.filter(is_wrapped)
        if (is_coloured := rest["text"].str.contains(f"^{MANGLED_COLOUR}")).any():
            done.append(rest.filter(is_coloured).with_columns(pl.col("text").str.replace_all(MANGLED_COLOUR, "")))
            rest = rest.filter(~is_coloured)
        for pattern in (json_start, *PREFIXES.values()):
            if rest.is_empty():
                break
            matches = rest["text"].str.contains(pattern)
            if matches.any():
                matched, rest = rest.filter(matches), rest.filter(~matches)
                done.append(_from_json(matched) if pattern is json_start else _strip(matched, pattern))
        lines = _join_partials(pl.concat([*done, rest]).sort("line", maintain_order=True))
    return lines


def _strip(lines: pl.DataFrame, pattern: str) -> pl.DataFrame:
    prefix = lines["text"].str.extract(pattern, 0)
    lines = lines.with_columns(pl.col("text").str.strip_prefix(prefix))
    groups = prefix.str.extract_groups(pattern).struct.unnest()
    found = {name: pl.lit(groups[name]) for name in groups.columns}
    if "inner" in found:
        lines = lines.with_columns(text=found["inner"] + pl.col("text"))
    if "epoch" in found:
        lines = lines.with_columns(pl.col("text").str.strip_suffix("]"))
        lines = _stamped(lines, epoch_instant(found["epoch"].cast(pl.Float64, strict=False)), pl.lit("utc"))
    if "stamp" in found:
        lines = _stamped(lines, pl.lit(iso_instants(groups["stamp"])), pl.lit("utc"))
    if "syslog_stamp" in found:
        moment = (f"{STAND_IN_YEAR} " + found["syslog_stamp"]).str.to_datetime("%Y %b %e %T", strict=False)
        lines = _stamped(lines, moment, pl.lit("yearless"))
    if "local_stamp" in found:
        lines = _stamped(lines, _local_time(found["local_stamp"]), pl.lit("local"))
    if "task" in found:
        lines = lines.with_columns(json_process=pl.lit("task ") + found["task"])
        found["prefix"] = pl.lit("task-") + found["task"]
    if "unknown" in found:
        found["prefix"] = found["unknown"]
    if "container" in found:
        found["origin"] = _origin(found["origin"], namespace=found.get("namespace"), container=found["container"])
    if "labels" in found:
        origins = {text: log_origin(dict(_LABEL.findall(text))).text() for text in groups["labels"].unique()}
        found["origin"] = found["labels"].replace_strict(origins, return_dtype=pl.String)
    if "partial" in found:
        lines = lines.with_columns(is_partial=found["partial"].is_not_null())
    given = (name for name in ("origin", "unit", "stream", "unknown", "prefix") if name in found)
    return lines.with_columns(pl.coalesce(found[name], name).alias(name) for name in given)


def _origin(name: pl.Expr, **others: pl.Expr | None) -> pl.Expr:
    """The text of an `Origin`, which is null without a name."""
    parts = (f"{key} " + value for key, value in others.items() if value is not None)
    return pl.when(name.is_not_null()).then(pl.concat_str(name, *parts, separator=SEPARATOR, ignore_nulls=True))


def _local_time(text: pl.Expr) -> pl.Expr:
    tidy = text.str.replace(",", ".", literal=True).str.replace("T", " ", literal=True)
    return plausible(tidy.str.to_datetime("%F %T%.f", time_unit="us", strict=False))


def _stamped(lines: pl.DataFrame, moment: pl.Expr, clock: pl.Expr) -> pl.DataFrame:
    """An inner stamp is closer to the event, so it wins, unless only the outer one has a zone."""
    wins = pl.col("new").is_not_null() & ((pl.col("new_clock") == "utc") | pl.col("stamp_clock").ne_missing("utc"))
    return (
        lines.with_columns(new=moment.cast(WALL_TIME), new_clock=clock)
        .with_columns(
            stamp=pl.when(wins).then("new").otherwise("stamp"),
            stamp_clock=pl.when(wins).then("new_clock").otherwise("stamp_clock"),
        )
        .drop("new", "new_clock")
    )


def _from_json(lines: pl.DataFrame) -> pl.DataFrame:
    columns = lines.columns
    prefix = pl.col("text").str.extract(rf"^{PROCESS_PREFIX}+", 0).fill_null("")
    bodies = lines.select(pl.col("text").str.strip_prefix(prefix))["text"]
    lines = lines.with_columns(json=transform(_journal_messages(bodies), json.dumps(_JSON_FIELDS)), prefix=prefix)
    get = pl.col("json").struct.field
    inner = pl.coalesce(get(key) for key in _TEXT_FIELDS)
    written = pl.coalesce(get(key) for key in TIME_KEYS)
    instant = pl.coalesce(
        iso_instants(lines.select(written).to_series()), epoch_instant(written.cast(pl.Float64, strict=False))
    )
    lines = lines.with_columns(instant=instant)
    lines = _stamped(lines, pl.col("instant"), pl.lit("utc"))
    if lines["instant"].has_nulls():
        lines = _stamped(lines, _local_time(written), pl.lit("local"))
        lines = _stamped(lines, _local_time(f"{STAND_IN_YEAR}-" + written), pl.lit("yearless"))
    # docker ends every whole line with a newline. Fluent Bit strips it, and passes on the CRI's flag instead.
    is_docker = get("stream").is_not_null() & get("time").is_not_null()
    is_split = (is_docker & ~inner.str.ends_with("\n") & (inner.str.len_bytes() >= 16384)) | (
        pl.coalesce(get("_p"), get("logtag")) == "P"
    )
    text = pl.concat_str(
        inner.str.strip_suffix("\n").str.strip_suffix("\r"), get("exc_info"), separator="\n", ignore_nulls=True
    )
    text = pl.col("prefix") + text.str.replace_all(COLOUR + r"|\x00", "")
    level = pl.coalesce(get("levelname"), get("level")).str.to_uppercase().replace(_LEVELS)
    logger = pl.when(get("levelname").is_not_null()).then(get("name").fill_null("root"))
    shipper, loki = get("kubernetes").struct.field, get("labels").struct.field
    google = get("resource").struct.field("labels").struct.field
    origin = _origin(
        pl.coalesce(shipper("pod_name"), loki("pod"), loki("instance"), google("pod_name"), get("_HOSTNAME")),
        namespace=pl.coalesce(shipper("namespace_name"), loki("namespace"), google("namespace_name")),
        cluster=pl.coalesce(loki("cluster"), google("cluster_name")),
        container=pl.coalesce(shipper("container_name"), loki("container"), google("container_name")),
    )
    return lines.with_columns(
        text=pl.when(inner.is_null()).then("text").otherwise(text),
        is_partial=is_split.fill_null(False),
        origin=pl.coalesce(origin, "origin"),
        stream=pl.coalesce(get("stream"), "stream"),
        unit=pl.coalesce(get("SYSLOG_IDENTIFIER"), "unit"),
        json_level=pl.coalesce(level, "json_level"),
        json_logger=pl.coalesce(logger, "json_logger"),
        json_process=pl.coalesce(get("processName") + " pid=" + get("process"), "json_process"),
    ).select(columns)  # fmt: skip


def _journal_messages(bodies: pl.Series) -> pl.Series:
    """journald's `MESSAGE` as `message`. It exports a line with control characters, such as colours, as byte values."""

    def as_text(found: re.Match[str]) -> str:
        text = bytes(int(value) % 256 for value in found[1].split(",")).decode(errors="replace")
        return f'"MESSAGE":{json.dumps(text)}'

    listed = bodies.str.contains(_BYTE_VALUES).arg_true()
    if not listed.is_empty():
        bodies = bodies.clone().scatter(listed, [re.sub(_BYTE_VALUES, as_text, body) for body in bodies.gather(listed)])
    return bodies.str.replace(r'([{,]\s*)"MESSAGE"(\s*:)', '${1}"message"${2}')


def _join_partials(lines: pl.DataFrame) -> pl.DataFrame:
    if not lines["is_partial"].any():
        return lines
    # The runtime splits each stream on its own, so a line of stderr may fall between the parts of one of stdout.
    lane = (pl.col("origin"), pl.col("stream"), (pl.col("line") // FILE_LINES).alias("file"))
    starts = ~pl.col("is_partial").shift(1).fill_null(False)
    return (
        lines.group_by(*lane, starts.cum_sum().over(lane).alias("whole"), maintain_order=True)
        .agg(
            pl.exclude("text", "last_line", "is_partial").first(),
            pl.col("text").str.join("").str.replace_all(COLOUR, ""),
            pl.col("last_line").last(),
            is_partial=None,
        )
        .with_columns(pl.col("is_partial").cast(pl.Boolean))
        .select(lines.columns)
    )
