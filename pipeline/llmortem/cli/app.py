"""The `llmortem` command: its subcommands, and the one place where errors become messages."""

import atexit
import gc
import io
import os
import sys
from typing import Annotated

import typer

from llmortem.cli import compare, explain, incidents, mcp, note, notify, plan, record, report, run, sql, triage, upkeep
from llmortem.cli.help_pages import PlainHelpCommand
from llmortem.errors import LlmortemError
from llmortem.text.escaping import LOOK_ALIKES, one_line, plain

# polars and DuckDB report a full disk in errors of their own.
_NO_ROOM = ("No space left on device", "Disk quota exceeded", "File too large")
ENVIRONMENT = {
    # Nothing here multiplies large matrices, and idle BLAS threads spin while numpy loads.
    "OPENBLAS_NUM_THREADS": "1",
    # pydantic would read every installed package's metadata to look for plugins.
    "PYDANTIC_DISABLE_PLUGINS": "1",
    # polars would give freed memory back within half a second, and ask for it again for the next chunk.
    "_RJEM_MALLOC_CONF": "dirty_decay_ms:3000",
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    triage.triage, run.run, incidents.incidents, explain.explain, note.note, compare.compare,
    plan.plan, sql.sql, report.report, incidents.causes,
    upkeep.init, run.rebuild, upkeep.prune, record.record, notify.notify, mcp.mcp,
):  # fmt: skip
    app.command(cls=PlainHelpCommand)(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"llmortem {version('llmortem')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Say why a vLLM server fails or is slow, from its logs, metrics and request traces. Start with `triage`."""


def main() -> None:
    # Most objects here are libraries' own and live to the end. By default they would be searched again and again.
    gc.set_threshold(100_000)
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    atexit.register(gc.freeze)
    # Logs and advice hold characters that an ASCII locale cannot print.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors=LOOK_ALIKES)
    try:
        app(prog_name="llmortem")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except LlmortemError as error:
        sys.exit("\n".join([f"llmortem: {one_line(str(error))}", *map(plain, getattr(error, "__notes__", []))]))
    except Exception as error:
        if reason := next((words for words in _NO_ROOM if words in str(error)), None):
            sys.exit(f"llmortem: {reason}. Nothing was lost: make room, and run the same command again.")
        if isinstance(error, OSError):
            sys.exit(f"llmortem: {one_line(str(error))}")
        raise
