import polars as pl
import pyarrow.parquet as pq

from llmortem.ingest.compaction import MAX_SMALL_FILES, compact
from llmortem.lake.manifest import Manifest
from llmortem.lake.staged import LOGS
from llmortem.lake.store import Lake
from llmortem.lake.writing import writing
from tests.ingest.staging import Staging


def test_files_that_are_small_only_on_disk_are_not_merged_in_memory(tmp_path):
    lake, count, rows = Lake(tmp_path / "lake"), MAX_SMALL_FILES + 2, 100_000
    with writing(lake):
        names = [
            lake.stage(LOGS, pl.select(segment=pl.repeat(n, rows), message=pl.lit("the same"))) for n in range(count)
        ]
        manifest = Manifest(staged=dict.fromkeys(names, "logs"))
        compact(lake, manifest, pl.DataFrame({"segment": range(count), "file": names, "rows": rows}))
    assert list(manifest.staged) == names


def test_a_batch_leaves_no_later_one_much_to_merge(tmp_path):
    lake, count, rows = Lake(tmp_path / "lake"), 3, 30_000
    with writing(lake):
        names = [lake.stage(LOGS, pl.select(segment=pl.repeat(n, rows))) for n in range(count)]
        manifest = Manifest(staged=dict.fromkeys(names, "logs"))
        segments = compact(lake, manifest, pl.DataFrame({"segment": range(count), "file": names, "rows": rows}))
        (merged,) = manifest.staged
        assert set(segments["file"]) == {merged}
        assert lake.read_staged(LOGS, merged).height == count * rows


def test_a_busy_log_s_hours_can_be_read_apart(tmp_path):
    lines = (
        f"INFO 11-02 {hour:02}:{n // 100:02}:00 [logger.py:1] step {n} is done\n"
        for hour, count in ((3, 5_000), (4, 10), (5, 5_000), (6, 5_000))
        for n in range(count)
    )
    staging = Staging(tmp_path).read({"server.log": "".join(lines)})
    hours = []
    for name in (name for name, kind in staging.lake.manifest().staged.items() if kind == "logs"):
        file = pq.ParquetFile(staging.lake.staged(name))
        groups = (file.read_row_group(n)["written_at"].to_pylist() for n in range(file.num_row_groups))
        hours += [{at.hour for at in times} for times in groups]
    assert hours[:3] == [{3}, {4, 5}, {6}]
