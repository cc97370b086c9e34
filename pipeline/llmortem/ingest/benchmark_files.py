"""Finds the benchmark reports among some files. They have no times, so `compare` reads them and the lake does not."""

import json
import re
from collections.abc import Iterator

from llmortem.errors import LlmortemError
from llmortem.ingest.containers import Budget, as_utf8, unpacked
from llmortem.ingest.discover import Found
from llmortem.measures.benchmarks import BenchmarkStage
from llmortem.readers.benchmark_reports import stages_in
from llmortem.settings import MIB, Limits

_HEAD_BYTES = 64 << 10
_REPORT_KEY = re.compile(rb'"(?:completed|benchmarks|load_summary|request_throughput)"\s*:')
_NEXT_OBJECT = re.compile(r"[\s,\[\]\ufeff]*\{")


def benchmark_stages(files: list[Found], limits: Limits) -> list[BenchmarkStage]:
    """A report on a whole sweep is left out beside the reports on its stages."""
    stages = [stage for file in files if not file.is_hidden and not file.problem for stage in _stages(file, limits)]
    return [stage for stage in stages if stage.load] or stages


def _stages(file: Found, limits: Limits) -> Iterator[BenchmarkStage]:
    with unpacked(file, Budget(limits)) as (packed, _):
        stream = as_utf8(packed)
        if not _REPORT_KEY.search(stream.peek(_HEAD_BYTES)):
            return
        text = stream.read(limits.document_mib * MIB).decode(errors="replace")
    end = 0
    # Several runs may be appended to one file.
    while start := _NEXT_OBJECT.match(text, end):
        try:
            report, end = json.JSONDecoder().raw_decode(text, start.end() - 1)
        except (ValueError, RecursionError):
            # The batch that read this file has already said what is wrong with it.
            return
        try:
            yield from stages_in(report)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise LlmortemError(f"{file.path} is a benchmark's report with a missing or odd field: {error}.") from None
