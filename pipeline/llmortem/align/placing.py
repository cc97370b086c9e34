"""Gives every segment its server and its shift to UTC."""

import re
from collections import defaultdict
from functools import cache
from typing import Any

import polars as pl

from llmortem.align.clock_changes import mark_second_passes
from llmortem.align.evidence import LogEvidence
from llmortem.align.fleet import Fleet, FleetServer
from llmortem.align.launch import read_settings, served_names
from llmortem.align.naming import name_servers
from llmortem.align.offsets import Reference, by_matching, by_zone, carried_on
from llmortem.align.servers import find_servers
from llmortem.align.settled import SegmentIndex
from llmortem.align.streams import Launch, Stream, build_streams
from llmortem.lake.manifest import Manifest
from llmortem.settings import Settings

_CLOCK = pl.col("clock")
_FLOATING = {"local", "yearless"}
_GUESSES = ["assumed_utc", "overlap"]
_WORKER = r"(?i)worker|rank"
_MOST_RECORDS, _DEFAULT_PORT = 30, "8000"
_REFERENCE_COLUMNS = ("hour", "first_at", "last_at", "clock", "load", "traffic", "shift_us")


def place(
    segments: pl.DataFrame,
    lifecycle: pl.DataFrame,
    before: pl.DataFrame,
    index: SegmentIndex,
    manifest: Manifest,
    settings: Settings,
) -> pl.DataFrame:
    """Add `server`, `deployment`, `server_role`, `offset_us`, `clock_basis` and `shift_us`."""
    segments = mark_second_passes(segments)
    records = (
        lifecycle.join(segments.select("segment", "stream", "year_shift", "clock", "is_second_pass"), on="segment")
        .with_columns(wall=pl.col("written_at").cast(pl.Int64) + pl.col("year_shift"))
        .sort("wall", "line")
    )
    streams = build_streams(segments, _launches(records), manifest, index)
    fleet = find_servers(streams, _id_links(segments), LogEvidence(index.lake), settings)
    is_read_again = pl.col("source").is_in(segments.filter("is_new")["source"].implode())
    named = before.filter(is_read_again).drop_nulls("server").group_by("source").agg(pl.col("server").unique())
    name_servers(fleet, {source: set(names) for source, names in named.iter_rows()})
    owners: list[tuple[int, str | None, str | None, str | None]] = [
        (id_, server.name, server.deployment, server.role) for id_, server in fleet.server_of.items()
    ]
    for stream, servers in fleet.shared.items():
        deployments = {server.deployment for server in servers}
        owners.append((stream.id, None, deployments.pop() if len(deployments) == 1 else None, None))
    names = dict.fromkeys(("server", "deployment", "server_role"), pl.String())
    schema = pl.Schema({"stream": segments.schema["stream"], **names})
    # A stream that had nothing to be matched against keeps its times as written.
    basis = _CLOCK.replace_strict({"utc": "written", "undated": "file_date"}, default="assumed_utc")
    offset = pl.col("offset_us").fill_null(pl.when(_CLOCK.is_in(_FLOATING)).then(0))
    placed = (
        segments.join(pl.DataFrame(owners, schema=schema, orient="row"), on="stream", maintain_order="left")
        .join(_offsets(fleet, segments, settings), on="segment", how="left", maintain_order="left")
        .with_columns(
            pl.col("clock_basis").fill_null(basis),
            offset,
            shift_us=pl.col("year_shift") - pl.col("offset_us").fill_null(0),
        )
    )
    return _place_undated(placed)


def _launches(records: pl.DataFrame) -> dict[int, Launch]:
    is_opening = pl.col("kind").is_in(["start", "args", "config"])
    seconds = pl.col("message").filter(pl.col("kind") == "process_start").cast(pl.Float64, strict=False)
    is_own = ~pl.col("process").str.contains(_WORKER).fill_null(False)
    is_death = (pl.col("kind") == "engine_death") & is_own
    is_traceback = (pl.col("kind") == "context") & pl.col("message").str.contains('"engine":"', literal=True) & is_own
    is_engine = pl.col("process").str.starts_with("EngineCore")
    streams = records.group_by("stream").agg(
        deaths=pl.col("wall").filter(is_death & (_CLOCK != "undated")),
        dead_engines=pl.col("process").filter(is_death & is_engine).unique(),
        has_failed=(is_death | is_traceback).any(),
        starts=pl.col("wall").filter(is_opening),
        second_starts=pl.col("wall").filter(is_opening & pl.col("is_second_pass")),
        process_starts=(seconds * 1e6).cast(pl.Int64, strict=False).drop_nulls().unique().sort(),
    )
    distinct = records.filter(is_opening).select("stream", "kind", "message").unique(maintain_order=True)
    opening = distinct.group_by("stream").head(_MOST_RECORDS).rows_by_key("stream")
    # Replicas log the same start.
    read = cache(read_settings)
    launches = {}
    for stream, deaths, dead_engines, has_failed, starts, second_starts, process_starts in streams.iter_rows():
        found = sorted(
            (read(*record) for record in opening.get(stream, [])), key=lambda s: "served_model_name" not in s
        )
        ports = [str(settings["port"]) for settings in found if "port" in settings]
        launches[stream] = Launch(
            starts=starts,
            second_pass_starts=frozenset(second_starts),
            process_starts=process_starts,
            deaths=deaths,
            dead_engines=frozenset(dead_engines),
            has_failed=has_failed,
            role=next(filter(None, map(_role_in, found)), None),
            models=list(dict.fromkeys(name for settings in found for name in served_names(settings))),
            port=ports[0] if ports else _DEFAULT_PORT if found else None,
            has_adapters=any(settings.get("enable_lora") for settings in found),
        )
    return launches


def _role_in(settings: dict[str, Any]) -> str | None:
    if (mode := settings.get("disaggregation_mode")) in ("prefill", "decode"):
        return str(mode)
    kv_role = re.search(r"kv_role\W+(\w+)", str(settings.get("kv_transfer_config")))
    return kv_role[1] if kv_role else None


def _id_links(segments: pl.DataFrame) -> dict[int, set[int]]:
    other = segments.select(match_segment="segment", other="stream")
    links: dict[int, set[int]] = defaultdict(set)
    for one, two in segments.join(other, on="match_segment").select("stream", "other").unique().iter_rows():
        links[one].add(two)
        links[two].add(one)
    return links


def _offsets(fleet: Fleet, segments: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    shared: dict[FleetServer, list[Stream]] = defaultdict(list)
    for stream, servers in fleet.shared.items():
        for server in servers if stream.is_engine or stream.clocks & _FLOATING else ():
            shared[server].append(stream)
    carried = carried_on(segments)
    is_open = (pl.col("is_new") & pl.col("clock_basis").is_in(_GUESSES)).any()
    is_guess_of = dict(carried.group_by("stream").agg(is_open).iter_rows())
    in_zone: dict[str, list[int]] = defaultdict(list)
    done: set[Stream] = set()
    kept, matched = [], []
    for server in fleet.servers:
        streams = [*server.streams, *shared[server]]
        floating = [stream for stream in streams if stream not in done and stream.clocks & _FLOATING]
        done.update(floating)
        is_alone = len(streams) == 1 and streams[0].clocks <= _FLOATING and not streams[0].needs_matching
        is_as_before = all(s.is_settled for s in streams) and len({s.was_server for s in server.streams}) == 1
        if zone := (server.setting and server.setting.timezone) or settings.timezone:
            in_zone[zone] += [stream.id for stream in floating]
        elif is_as_before and not is_alone and _keeps_its_zones(server, streams, floating, is_guess_of):
            kept += [stream.id for stream in floating]
        elif floating and not is_alone:
            matched += _match_clocks(server, streams, floating)
    zoned = (by_zone(segments.filter(pl.col("stream").is_in(ids)), zone) for zone, ids in in_zone.items())
    carried = carried.filter(pl.col("stream").is_in(kept)).select("segment", "offset_us", "clock_basis")
    return pl.concat([carried, *zoned, *matched])


def _keeps_its_zones(
    server: FleetServer, streams: list[Stream], floating: list[Stream], is_guess_of: dict[int, bool]
) -> bool:
    """Whether no clock may have changed, and the new data does not show a zone that was only guessed."""
    if not all(stream.id in is_guess_of for stream in floating):
        return False
    if not any(is_guess_of[stream.id] for stream in floating):
        return True
    latest = {stream: part for stream in streams if (part := stream.latest()).segments.height}
    tried = [latest[stream] for stream in floating if stream in latest]
    return all(rows["clock_basis"].is_in(_GUESSES).all() for rows in _match_clocks(server, [*latest.values()], tried))


def _match_clocks(server: FleetServer, streams: list[Stream], floating: list[Stream]) -> list[pl.DataFrame]:
    """Streams are placed in turn, the server's own log first, and each then helps to place the next."""
    found = []
    streams.sort(key=lambda s: (not s.is_engine, s.role != "log", -s.segments.height))
    reference = Reference(process_starts=[at for s in server.of_role("metrics") for at in s.launch.process_starts])
    for stream in (stream for stream in streams if stream.is_engine):
        written = stream.detailed_segments.filter((_CLOCK == "utc") & (pl.col("kind") != "lifecycle"))
        if not written.is_empty():
            reference.parts.append(written.with_columns(shift_us=pl.lit(0, pl.Int64)).select(_REFERENCE_COLUMNS))
    for stream in sorted(floating, key=streams.index):
        # A server's logs follow each other, so their not overlapping says nothing about their zones.
        is_later_log = stream.role == "log" and reference.known_offset is not None
        known = Reference(known_offset=reference.known_offset) if is_later_log else reference
        offsets = by_matching(stream, known)
        found.append(offsets)
        reference.known_offset = reference.known_offset or offsets.select("offset_us", "clock_basis").row(-1)
        shifted = stream.detailed_segments.join(offsets, on="segment").with_columns(
            shift_us=pl.col("year_shift") - pl.col("offset_us")
        )
        reference.parts.append(shifted.select(_REFERENCE_COLUMNS))
    return found


def _place_undated(placed: pl.DataFrame) -> pl.DataFrame:
    """An undated file ends at its file date, unless one of its requests is on record elsewhere."""
    is_undated = _CLOCK == "undated"
    others = placed.select(match_segment="segment", match_shift="shift_us")
    at_match = pl.when(is_undated).then(pl.col("match_other_at") + pl.col("match_shift") - pl.col("match_written_at"))
    at_file_date = pl.col("file_date_us") - pl.when(is_undated).then("last_at").max().over("source")
    return placed.join(others, on="match_segment", how="left", maintain_order="left").with_columns(
        shift_us=pl.when(is_undated)
        .then(pl.coalesce(at_match.min().over("source"), at_file_date))
        .otherwise("shift_us")
    )
