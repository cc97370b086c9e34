"""Who was at fault for a failed request. The report, `compare` and users' SQL all read the column made from this."""

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.catalog.symptoms import UNSERVED

# A request or two wait between steps on any busy server.
_SHORTEST_QUEUE = 3
# No server can promise a whole answer sooner than this.
_IMPATIENT_S = 10


def is_callers_fault() -> pl.Expr:
    """For rows of `requests` with their `symptom` and `cause`. It is true only on evidence, and null where none failed.

    A refusal is its own evidence. A timeout is the caller's only if gauges show that the server had no queue, and the
    caller gave up within seconds. After a longer wait, a slow server would look the same.
    """
    was_impatient = (pl.col("peak_waiting") < _SHORTEST_QUEUE) & (pl.col("latency_s") < _IMPATIENT_S)
    has_evidence = ~pl.col("symptom").is_in(UNSERVED) | was_impatient.fill_null(False)
    return pl.col("cause").is_in(CAUSES.having("is_callers_fault")) & has_evidence
