"""Keeps the staged files few: small ones are merged, and retired rows are left behind."""

import polars as pl

from llmortem.lake.manifest import Manifest
from llmortem.lake.staged import STAGED
from llmortem.lake.store import Lake

SMALL_BYTES = 2 << 20
MAX_SMALL_FILES = 8
MAX_MERGED_BYTES = 8 << 20
# A flood of one error compresses to almost nothing, so rows count as well as bytes.
ROW_BYTES, SAMPLE_BYTES = 32, 4


def compact(lake: Lake, manifest: Manifest, segments: pl.DataFrame) -> pl.DataFrame:
    """Update `manifest.staged`, and return the index with each segment's file."""
    rows_in = dict(segments.drop_nulls("file").group_by("file").agg(pl.col("rows").sum()).iter_rows())
    manifest.staged = {name: kind for name, kind in manifest.staged.items() if name in rows_in or kind == "series"}
    for kind, table in STAGED.items():
        sizes = {
            name: lake.staged(name).stat().st_size for name, file_kind in manifest.staged.items() if file_kind == kind
        }
        row_bytes = SAMPLE_BYTES if kind == "samples" else ROW_BYTES
        sizes = {name: max(size, rows_in.get(name, 0) * row_bytes) for name, size in sizes.items()}
        small = [name for name, size in sizes.items() if size < SMALL_BYTES]
        # What would make a file that is not small is merged now, so that no later batch pays for it.
        while len(small) > MAX_SMALL_FILES or sum(sizes[name] for name in small) >= SMALL_BYTES:
            # Files are listed in the order of their arrival, so neighbours in the list are mostly neighbours in time.
            merging, size = [], 0
            while small and size < MAX_MERGED_BYTES:
                merging.append(small.pop(0))
                size += sizes[merging[-1]]
            rows = lake.read_staged(table, *merging)
            if kind == "series":
                rows = rows.unique("series_id", keep="first", maintain_order=True)
            elif rows.height > sum(rows_in[name] for name in merging):
                rows = rows.join(segments.select("segment"), on="segment", how="semi", maintain_order="left")
            merged = lake.stage(table, rows)
            manifest.staged = {
                name: file_kind for name, file_kind in manifest.staged.items() if name not in merging
            } | {merged: kind}
            segments = segments.with_columns(pl.col("file").replace(dict.fromkeys(merging, merged)))
    return segments
