"""Great Expectations, in a process of its own: it takes seconds to import, which then pass while the batch works."""

import gc
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from llmortem.errors import LlmortemError


class Validator:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> subprocess.Popen[str]:
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env=os.environ | {"GX_ANALYTICS_ENABLED": "false", "OPENBLAS_NUM_THREADS": "1"},
            )
        return self._process

    def unexpected_rows(
        self, suite: str, expectations: Sequence[tuple[str, dict[str, Any]]], columns: Mapping[str, list[Any]]
    ) -> list[list[int]]:
        """For each expectation, given as its type and arguments, the numbers of the rows that fail it."""
        process = self.start()
        assert process.stdin is not None and process.stdout is not None
        try:
            print(json.dumps([suite, expectations, columns]), file=process.stdin, flush=True)
            unexpected: list[list[int]] = json.loads(process.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise LlmortemError(
                f"Great Expectations stopped at the `{suite}` table. The lake is whole, but unchecked. "
                f"`{sys.executable} -c 'import great_expectations'` may show why."
            ) from None
        return unexpected

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _serve() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    # The summary comes first.
    os.nice(5)
    # The import makes millions of objects that all stay alive, so searching them for garbage is wasted time.
    gc.disable()
    import great_expectations as gx
    import pandas as pd
    from great_expectations.expectations.registry import get_expectation_impl

    context: Any = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = {"globally": False}
    batches = (
        context.data_sources.add_pandas("lake")
        .add_dataframe_asset("figures")
        .add_batch_definition_whole_dataframe("all")
    )
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        name, expectations, columns = json.loads(line)
        suite = gx.ExpectationSuite(
            name,
            expectations=[
                get_expectation_impl(type_)(**arguments, meta={"number": number})
                for number, (type_, arguments) in enumerate(expectations)
            ],
        )
        batch = batches.get_batch({"dataframe": pd.DataFrame(columns)})
        results = batch.validate(suite, result_format="COMPLETE").results
        results.sort(key=lambda result: result.expectation_config.meta["number"])
        print(json.dumps([result.result["unexpected_index_list"] for result in results]), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
