"""`llmortem record`."""

from pathlib import Path
from typing import Annotated

import typer


def record(
    upstream: Annotated[str, typer.Argument(metavar="UPSTREAM", help="The server, such as http://127.0.0.1:8000.")],
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="The port for clients. 0 picks a free one.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write, which `llmortem run` reads.")],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    caller_header: Annotated[
        str | None, typer.Option(metavar="NAME", help="The header that names the caller. An API key in it is hashed.")
    ] = None,
    keep_prompts: Annotated[bool, typer.Option("--keep-prompts", help="Also record the prompts.")] = False,
    sample: Annotated[
        float,
        typer.Option(
            metavar="SHARE",
            min=0,
            max=1,
            help="The share of healthy answers to keep whole, from 0 to 1. The rest are shortened.",
        ),
    ] = 1,
    max_mib: Annotated[
        float, typer.Option(metavar="MIB", min=0.01, max=1e9, help="Past this size, the oldest files are deleted.")
    ] = 1024,
    metrics_path: Annotated[str, typer.Option(metavar="PATH", help="Where the server's metrics are.")] = "/metrics",
    scrape_interval: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="The time between scrapes. 0 turns them off.")
    ] = 5,
    drain: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long requests may go on after SIGTERM.")
    ] = 25,
) -> None:
    """Record a server's answers and metrics, through a proxy."""
    from llmortem.record import server
    from llmortem.record.options import MIB, Options, parse_upstream

    server.record(
        Options(
            upstream=parse_upstream(upstream),
            output=output.expanduser(),
            host=host,
            port=port,
            caller_header=caller_header,
            keeps_prompts=keep_prompts,
            sample=sample,
            max_bytes=int(max_mib * MIB),
            metrics_path=metrics_path,
            scrape_interval_s=scrape_interval,
            drain_s=drain,
        )
    )
