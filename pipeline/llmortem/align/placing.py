"""Gives every segment its server and its shift to UTC."""

from collections import defaultdict
from functools import cache

import polars as pl

from llmortem.align.fleet import Fleet, FleetServer
from llmortem.align.launch import read_settings, served_names
from llmortem.align.offsets import Reference, by_matching, by_zone
from llmortem.align.servers import find_servers
from llmortem.align.streams import Launch, Stream, build_streams
from llmortem.lake.manifest import Manifest
from llmortem.settings import Settings

_CLOCK = pl.col("clock")
_FLOATING = {"local", "yearless"}
_MOST_RECORDS, _DEFAULT_PORT = 30, "8000"
_OFFSETS = pl.Schema({"segment": pl.Int64, "offset_us": pl.Int64, "clock_basis": pl.String})
_REFERENCE_COLUMNS = ("hour", "first_at", "last_at", "clock", "load", "traffic", "shift_us")


def place(
    segments: pl.DataFrame, lifecycle: pl.DataFrame, before: pl.DataFrame, manifest: Manifest, settings: Settings
) -> pl.DataFrame:
    """Add `server`, `deployment`, `offset_us`, `clock_basis` and `shift_us`. `before` is the last placements."""
    records = (
        lifecycle.join(segments.select("segment", "stream", "year_shift"), on="segment")
        .with_columns(wall=pl.col("written_at").cast(pl.Int64) + pl.col("year_shift"))
        .sort("wall", "line")
    )
    streams = build_streams(segments, _launches(records), manifest)
    fleet = find_servers(streams, _id_links(segments), settings)
    named = before.drop_nulls("server").group_by("source").agg(pl.col("server").unique().sort())
    fleet.name_servers(dict(named.iter_rows()))
    owners: list[tuple[int, str | None, str | None]] = [
        (stream.id, server.name, server.deployment) for server in fleet.servers for stream in server.streams
    ]
    for stream, servers in fleet.shared.items():
        deployments = {server.deployment for server in servers}
        owners.append((stream.id, None, deployments.pop() if len(deployments) == 1 else None))
    schema = pl.Schema({"stream": segments.schema["stream"], "server": pl.String(), "deployment": pl.String()})
    # A stream that had nothing to be matched against keeps its times as written.
    basis = _CLOCK.replace_strict({"utc": "written", "undated": "file_date"}, default="assumed_utc")
    offset = pl.col("offset_us").fill_null(pl.when(_CLOCK.is_in(_FLOATING)).then(0))
    placed = (
        segments.join(pl.DataFrame(owners, schema=schema, orient="row"), on="stream", maintain_order="left")
        .join(_offsets(fleet, settings), on="segment", how="left", maintain_order="left")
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
    streams = records.group_by("stream").agg(
        starts=pl.col("wall").filter(is_opening),
        process_starts=(seconds * 1e6).cast(pl.Int64, strict=False).drop_nulls().unique().sort(),
    )
    distinct = records.filter(is_opening).select("stream", "kind", "message").unique(maintain_order=True)
    opening = distinct.group_by("stream").head(_MOST_RECORDS).rows_by_key("stream")
    # Replicas log the same start.
    read = cache(read_settings)
    launches = {}
    for stream, starts, process_starts in streams.iter_rows():
        found = sorted(
            (read(*record) for record in opening.get(stream, [])), key=lambda s: "served_model_name" not in s
        )
        ports = [str(settings["port"]) for settings in found if "port" in settings]
        launches[stream] = Launch(
            starts=starts,
            process_starts=process_starts,
            models=list(dict.fromkeys(name for settings in found for name in served_names(settings))),
            port=ports[0] if ports else _DEFAULT_PORT if found else None,
            has_adapters=any(settings.get("enable_lora") for settings in found),
        )
    return launches


def _id_links(segments: pl.DataFrame) -> dict[int, set[int]]:
    other = segments.select(match_segment="segment", other="stream")
    links: dict[int, set[int]] = defaultdict(set)
    for one, two in segments.join(other, on="match_segment").select("stream", "other").unique().iter_rows():
        links[one].add(two)
        links[two].add(one)
    return links


def _offsets(fleet: Fleet, settings: Settings) -> pl.DataFrame:
    found: dict[Stream, pl.DataFrame] = {}
    shared: dict[FleetServer, list[Stream]] = defaultdict(list)
    for stream, servers in fleet.shared.items():
        for server in servers:
            shared[server].append(stream)
    for server in fleet.servers:
        _settle_clocks(server, shared[server], settings, found)
    return pl.concat([pl.DataFrame(schema=_OFFSETS), *found.values()])


def _settle_clocks(
    server: FleetServer, shared: list[Stream], settings: Settings, found: dict[Stream, pl.DataFrame]
) -> None:
    """Streams are placed in turn, the server's own log first, and each then helps to place the next."""
    streams = [*server.streams, *shared]
    floating = [stream for stream in streams if stream not in found and stream.clocks & _FLOATING]
    zone = (server.setting and server.setting.timezone) or settings.timezone
    if zone:
        found |= {stream: by_zone(stream, zone) for stream in floating}
    if zone or not floating or (len(streams) == 1 and streams[0].clocks <= _FLOATING and not streams[0].needs_matching):
        return
    streams.sort(key=lambda s: (not s.is_engine, s.role != "log", -s.segments.height))
    reference = Reference(process_starts=[at for s in server.of_role("metrics") for at in s.launch.process_starts])
    for stream in streams:
        written = stream.segments.filter((_CLOCK == "utc") & (pl.col("kind") != "lifecycle"))
        if stream.is_engine and not written.is_empty():
            reference.parts.append(written.with_columns(shift_us=pl.lit(0, pl.Int64)).select(_REFERENCE_COLUMNS))
    for stream in sorted(floating, key=streams.index):
        # A server's logs follow each other, so their not overlapping says nothing about their zones.
        is_later_log = stream.role == "log" and reference.known_offset is not None
        known = Reference(known_offset=reference.known_offset) if is_later_log else reference
        offsets = found[stream] = by_matching(stream, known)
        reference.known_offset = reference.known_offset or offsets.select("offset_us", "clock_basis").row(-1)
        shifted = stream.segments.join(offsets, on="segment").with_columns(
            shift_us=pl.col("year_shift") - pl.col("offset_us")
        )
        reference.parts.append(shifted.select(_REFERENCE_COLUMNS))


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
