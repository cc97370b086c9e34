"""The rows that compare `llmortem record` with a direct connection and with nginx, all on 127.0.0.1."""

import asyncio
import gzip
import os
import resource
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvloop

from tests.benchmarks.bench import Bench
from tests.benchmarks.measure import BenchmarkError
from tests.benchmarks.streaming import CHUNKS_PER_S, Tally, Upstream, connect
from tests.benchmarks.table import Result, sizes
from tests.operation.servers import free_ports, serving

STREAMS, CHUNKS_PER_ANSWER = 500, 100
ANSWERS_PER_STREAM, LIGHT_REQUESTS = 4, 500
LIGHT_PAUSE_S, DEADLINE_S = 0.005, 300
MOST_BYTES, ALLOWED_DELAY_MS, ALLOWED_TIMES_NGINX = 200e6, 2, 3
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log access.log;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    upstream engine {{ server 127.0.0.1:{upstream}; keepalive 600; }}
    server {{
        listen 127.0.0.1:{port} backlog=2048;
        location / {{
            proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
        }}
    }}
}}
"""


@dataclass(frozen=True)
class Load:
    chunks_per_s: float
    p99_delay_ms: float
    cores: float
    chunks_per_cpu_s: float
    peak_bytes: int


def recorder(bench: Bench) -> Iterator[Result]:
    if not shutil.which("nginx"):
        raise BenchmarkError("The recorder's rows need nginx: apt-get install nginx.")
    folder = bench.scratch / "recorder"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    answers, light = max(round(ANSWERS_PER_STREAM * bench.scale), 1), max(round(LIGHT_REQUESTS * bench.scale), 50)
    try:
        first_byte_ms, loads = uvloop.run(asyncio.wait_for(_measure(folder, answers, light), DEADLINE_S))
    except (ConnectionError, TimeoutError) as error:
        raise BenchmarkError(f"The streams failed ({error!r}). The proxies' logs are in {folder}.") from None
    recorded = sum(gzip.decompress(path.read_bytes()).count(b'"stop"') for path in folder.glob("out/requests-*"))
    if recorded != light + STREAMS * answers:
        raise BenchmarkError(f"The recorder wrote {recorded} whole answers of {light + STREAMS * answers}.")

    ours, theirs = (first_byte_ms[name] - first_byte_ms["direct"] for name in ("recorder", "nginx"))
    work = f"Recorder: time added to the first byte (direct: {first_byte_ms['direct']:.2f} ms)"
    yield Result(work, "nginx", f"{ours:.2f} ms", f"{theirs:.2f} ms", theirs / ours if ours > 0 else None)
    allowed = max(ALLOWED_TIMES_NGINX * theirs, ALLOWED_DELAY_MS)
    yield Result(
        work, "3 × nginx's, or 2 ms", f"{ours:.2f} ms", f"{allowed:.2f} ms", allowed / max(ours, 1e-3), at_least=1
    )
    load, nginx, work = loads["recorder"], loads["nginx"], f"Recorder, {STREAMS} streams"
    for name in ("direct", "nginx"):
        figures = (f"{each.chunks_per_s:,.0f}/s, p99 {each.p99_delay_ms:.1f} ms" for each in (load, loads[name]))
        ratio = load.chunks_per_s / loads[name].chunks_per_s
        yield Result(f"{work}: chunks and their delay", name, *figures, ratio, at_least=0.99)
    figures = (f"{each.chunks_per_cpu_s:,.0f}" for each in (load, nginx))
    yield Result(f"{work}: chunks per CPU second", "nginx", *figures, load.chunks_per_cpu_s / nginx.chunks_per_cpu_s)
    yield Result(f"{work}: CPU", "one core", f"{load.cores:.2f} cores", "1 core", 1 / load.cores, at_least=1)
    yield sizes(f"{work}: peak memory", "the limit", load.peak_bytes, MOST_BYTES)


async def _measure(folder: Path, answers: int, light: int) -> tuple[dict[str, float], dict[str, Load]]:
    """The proxies run on one core, and the server and its clients on another."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 8192), hard_limit))
    ports = dict(zip(("direct", "nginx", "recorder"), free_ports(3), strict=True))
    (folder / "nginx.conf").write_text(NGINX.format(upstream=ports["direct"], port=ports["nginx"]))
    commands = {
        "nginx": ["nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"],
        "recorder": [
            sys.executable, "-m", "llmortem", "record", f"127.0.0.1:{ports['direct']}", "--port", ports["recorder"],
            "--output", folder / "out", "--scrape-interval", "0",
        ],
    }  # fmt: skip
    cores = sorted(os.sched_getaffinity(0))
    server = await asyncio.get_running_loop().create_server(Upstream, "127.0.0.1", ports["direct"], backlog=2048)
    with ExitStack() as stack:
        stack.callback(server.close)
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, cores[:1])
        proxies = {
            name: stack.enter_context(serving(words, folder / f"{name}.log")) for name, words in commands.items()
        }
        os.sched_setaffinity(0, cores[-1:])
        first_byte_ms = await _first_bytes(ports, light)
        loads = {
            name: await _load(port, answers, proxies[name].pid if name in proxies else os.getpid())
            for name, port in ports.items()
        }
        proxies["recorder"].terminate()
        proxies["recorder"].wait()
    return first_byte_ms, loads


async def _first_bytes(ports: dict[str, int], requests: int) -> dict[str, float]:
    """One request at a time. The three routes take turns, so that a slow spell of the machine falls on all."""
    clients = {}
    for name, port in ports.items():
        while name not in clients:
            await asyncio.sleep(0.2)
            with suppress(ConnectionRefusedError):
                clients[name] = await connect(port, Tally())
    for _ in range(requests):
        for client in clients.values():
            await client.ask(1)
            await asyncio.sleep(LIGHT_PAUSE_S)
    for client in clients.values():
        client.transport.close()
    return {name: statistics.median(client.tally.first_bytes_ns) / 1e6 for name, client in clients.items()}


async def _load(port: int, answers: int, pid: int) -> Load:
    """The streams start over one second. The rate is counted while all of them run."""
    tally, process = Tally(), psutil.Process(pid)

    async def stream(number: int) -> None:
        await asyncio.sleep(number / STREAMS)
        client = await connect(port, tally)
        for _ in range(answers):
            await client.ask(CHUNKS_PER_ANSWER)
            await asyncio.sleep(1 / CHUNKS_PER_S)
        client.transport.close()

    def reading() -> tuple[float, int, float]:
        return time.monotonic(), len(tally.delays_ns), sum(process.cpu_times()[:2])

    before = reading()
    streams = asyncio.gather(*map(stream, range(STREAMS)))
    await asyncio.sleep(1.5)
    start = reading()
    await asyncio.sleep(answers * CHUNKS_PER_ANSWER / CHUNKS_PER_S - 2)
    wall_s, chunks, cpu_s = (now - then for now, then in zip(reading(), start, strict=True))
    await streams
    # The recorder parses and writes an answer after its end, and that is part of the cost.
    await asyncio.sleep(1)
    if len(tally.delays_ns) != STREAMS * answers * CHUNKS_PER_ANSWER:
        raise BenchmarkError(f"{len(tally.delays_ns)} chunks arrived of {STREAMS * answers * CHUNKS_PER_ANSWER}.")
    peak_kib = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    p99_ms = statistics.quantiles(tally.delays_ns, n=100)[-1] / 1e6
    per_cpu_s = len(tally.delays_ns) / (reading()[2] - before[2])
    return Load(chunks / wall_s, p99_ms, cpu_s / wall_s, per_cpu_s, int(peak_kib) * 1024)
