"""Which records are one request, and which only look alike."""

import json
import os
import random
from datetime import UTC, datetime

from llmortem.lake.store import Lake
from llmortem.quality.accounting import records_unaccounted
from tests.lakes import analyse
from tests.readers.samples import CREATED, REQUEST, chat, json_lines, lines, scrape, stats
from tests.readers.test_trace_formats import envoy


def iso(seconds):
    return datetime.fromtimestamp(CREATED + seconds, UTC).isoformat(timespec="milliseconds")


def lake_of(folder, files):
    for name, content in files.items():
        (folder / "input" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "input" / name).write_text(content)
    ask = analyse(folder / "lake", folder / "input")
    assert accounting(folder) == 0
    return ask


def accounting(folder):
    lake = Lake(folder / "lake")
    return records_unaccounted(lake, lake.manifest())


def flat(n, **fields):
    return {"started_at": iso(10 * n), "latency_s": 1, "finish_reason": "stop", "output": "Paris."} | fields


def test_a_request_that_every_hop_recorded_is_one_row(tmp_path):
    chance, files = random.Random(1), {"client": [], "litellm": [], "envoy": [], "nginx": [], "server.log": []}
    for n in range(300):
        start, took, has_failed = chance.uniform(0, 30), chance.uniform(0.2, 9), n % 10 == 0
        status, body = (500, {}) if has_failed else (200, chat(id_=f"chatcmpl-{n:016x}") | {"created": None})
        client = {"started_at": iso(start), "ended_at": iso(start + took + 0.02), "status": status, "response": body}
        gateway = {
            "call_type": "acompletion", "startTime": iso(start + 0.01), "endTime": iso(start + took + 0.01),
            "response": body, "metadata": {"user_api_key_team_alias": "shop"}, "error_str": has_failed and "Failed",
            "error_information": {"error_code": "500"},
        }  # fmt: skip
        end = datetime.fromtimestamp(CREATED + start + took, UTC)
        files["client"].append(json.dumps(client))
        files["litellm"].append(json.dumps(gateway))
        files["envoy"].append(envoy(status, ms=round(took * 1000), start=iso(start + 0.012), id_=f"x{n}"))
        files["nginx"].append(
            f'10.0.0.1 - - [{end:%d/%b/%Y:%H:%M:%S %z}] "POST /v1/chat/completions HTTP/1.1" {status} 9 "-" "curl"'
        )
        if not has_failed:
            at = iso(start + 0.02)
            files["server.log"].append(f"{at} INFO 03-14 {at[11:19]} [l.py:1] Added request chatcmpl-{n:016x}.")
    files["server.log"].sort()
    ask = lake_of(tmp_path, {name: lines(*texts) for name, texts in files.items()})
    summary = "select recorded_by, records, caller, http_status, count(*), count(excerpt), sum(has_log_lines::int)"
    assert ask(f"{summary} from requests group by all order by http_status") == [
        ("client+envoy+litellm+nginx", 4, "shop", 200, 270, 270, 270),
        ("client+envoy+litellm+nginx", 4, "shop", 500, 30, 0, 0),
    ]


def test_a_gateways_other_traffic_stays(tmp_path):
    log = [envoy(ms=took, start=iso(10 * n), id_=f"{n}-{took}") for n in range(5) for took in (1000, 4000)]
    ask = lake_of(tmp_path, {"client": json_lines(*map(flat, range(5))), "envoy": lines(*log)})
    assert ask("select recorded_by, latency_s, count(*) from requests group by all order by all") == [
        ("client+envoy", 1, 5), ("envoy", 4, 5),
    ]  # fmt: skip


def test_harnesses_that_each_count_from_zero_keep_their_requests(tmp_path):
    runs = {"a": {"model": "a"}, "b": {"model": "b"}, "copy of b": {"model": "b", "note": "x"}}
    files = {name: json_lines(*(flat(n, request_id=f"req-{n}", **run) for n in range(9))) for name, run in runs.items()}
    ask = lake_of(tmp_path, files)
    assert ask("select model, count(*), sum(records) from requests group by all order by all") == [
        ("a", 9, 9), ("b", 9, 18),
    ]  # fmt: skip


def test_requests_without_ids_from_two_callers_stay_apart(tmp_path):
    ask = lake_of(tmp_path, {name: json_lines(*(flat(n, caller=name) for n in range(9))) for name in "ab"})
    assert ask("select caller, count(*) from requests group by all order by all") == [("a", 9), ("b", 9)]


def test_a_corrected_sheet_replaces_its_rows_and_a_new_one_adds_to_them(tmp_path):
    def save(rows, date):
        path = tmp_path / "requests.csv"
        path.write_text(lines(",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows)))
        os.utime(path, (date, date))
        return analyse(tmp_path / "lake", path)("select count(*), sum(latency_s), count(error) from requests")

    rows = [flat(n, error="Oops" if n == 1 else "") for n in range(9)]
    assert save(rows, CREATED) == [(9, 9, 1)]
    rows[1]["error"], rows[2]["latency_s"], rows[3]["started_at"] = "", 2, iso(33)
    assert save(rows, CREATED + 1) == [(9, 10, 0)]
    assert save([flat(n + 8.5) for n in range(9)], CREATED + 2) == [(18, 19, 0)]


def test_a_request_body_joins_its_response_in_another_file(tmp_path):
    answers = [{"custom_id": f"r{n}", "response": {"body": chat(id_=f"chatcmpl-{n}")}} for n in (2, 1)]
    lake_of(tmp_path, {"results.jsonl": json_lines(*answers), "7/response.json": json.dumps(chat(id_="chatcmpl-7"))})
    bodies = [{"custom_id": f"r{n}", "body": REQUEST | {"max_tokens": n}} for n in (1, 2)]
    others = {f"{n}/request.json": json.dumps(REQUEST | {"max_tokens": n}, indent=1) for n in (7, 8)}
    ask = lake_of(tmp_path, {"batch.jsonl": json_lines(*bodies)} | others)
    assert ask("select request_id, max_tokens from requests order by all") == [(f"chatcmpl-{n}", n) for n in (1, 2, 7)]


def test_an_address_finds_its_replica(tmp_path):
    files = {}
    for n in (1, 2):
        labelled = scrape().replace("{", f'{{pod="chat-{n}",instance="10.0.0.{n}:8000",')
        files[f"metrics/{n}.prom"] = f"# {iso(0)}\n{labelled}"
        files[f"pods/chat-{n}.log"] = lines(f"[pod/chat-{n}/vllm] {iso(0)} {stats()}")
    hosts = ("10.0.0.2", "chat-1.chat.llm.svc", "chat.llm.svc")
    files["gateway.jsonl"] = json_lines(*(flat(n, api_base=f"http://{host}:8000/v1") for n, host in enumerate(hosts)))
    ask = lake_of(tmp_path, files)
    assert ask("select server from requests order by started_at") == [("chat-2",), ("chat-1",), (None,)]
