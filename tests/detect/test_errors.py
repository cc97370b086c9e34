"""Errors are read by their structure: the chain of exceptions, error numbers, frames and the server's phase."""

import pytest

from llmortem.catalog.reading import deciding_exception, phase_shown, stage_shown
from llmortem.catalog.tracebacks import parse_error
from tests.lakes import analyse
from tests.telemetry import Log

PACKAGES = "/opt/venv/lib/python3.12/site-packages"
DIED, FAILED = "EngineCore encountered a fatal error.", "EngineCore failed to start."


def trace(exception, *places):
    frames = (
        f'  File "{PACKAGES}/{path}", line 1, in {name}\n    go()' for path, name in (p.split(":") for p in places)
    )
    return "\n".join(["Traceback (most recent call last):", *frames, exception])


def serving():
    return Log().launch().stats(10, 200)


def fails_to_start(text, log=None):
    return (log or Log().launch(comes_up=False)).say(90, f"{FAILED}\n{text}", "ERROR", "EngineCore")


def dies(text):
    return serving().say(200, f"{DIED}\n{text}", "ERROR", "EngineCore")


def in_requests(*errors):
    log = serving()
    for n, error in enumerate(errors):
        log.say(50 + 20 * n, error, "ERROR").access(50 + 20 * n, 500)
    return log


STEP = "vllm/v1/engine/core.py:step"
HANDLER = "Exception in ASGI application\n" + trace(
    "{}", "starlette/routing.py:app", "vllm/entrypoints/serving.py:chat"
)
CASES = {
    "full-disk": (fails_to_start(trace("OSError: [Errno 28] Kein Platz", "torch/_inductor/x.py:f")), "storage_failure"),
    "assertion-in-loader": (fails_to_start(trace("AssertionError", "vllm/layers.py:weight_loader")), "bad_checkpoint"),
    "bare-assertion-in-step": (dies(trace("AssertionError", STEP)), "engine_bug"),
    "plugins-error": (dies(trace("KeyError: 'tenant'", STEP, "acme/hooks.py:audit")), "unknown"),
    "strange-start": (fails_to_start(trace("MoonError: no", "vllm/model_executor/model_loader/x.py:f")), "unknown"),
    "warning-first": (
        fails_to_start(
            trace("RuntimeError: writer closed", "vllm/model_executor/model_loader/x.py:f"),
            Log().launch(comes_up=False).say(5, "Not enough free disk space to download the file.", "WARNING"),
        ),
        "storage_failure",
    ),
    "handler": (in_requests(HANDLER.format("KeyError: 'a'"), HANDLER.format("KeyError: 'b'")), "request_handler_bug"),
    "names-differ": (in_requests(*(f"The audit store has no tenant {name}" for name in ("ada", "bo"))), "unknown"),
    "queue-limit": (Log().launch(max_num_queued_reqs=8).stats(10, 99).access(50, 503), "load_shedding"),
    "harmless": (serving().say(50, "Error retrieving safetensors: Repo id must be in the form 'a'", "ERROR"), None),
    "outlived": (serving().say(3, "The fast path is broken", "ERROR"), None),
}  # fmt: skip


@pytest.fixture(scope="module")
def sql(tmp_path_factory):
    folder = tmp_path_factory.mktemp("errors")
    for name, (log, _) in CASES.items():
        log.save(folder / "in" / name / "server.log")
    return analyse(folder / "lake", folder / "in")


@pytest.mark.parametrize("name", CASES)
def test_an_error_is_one_incident_with_the_cause_that_its_structure_shows(sql, name):
    cause = CASES[name][1]
    assert sql(f"select cause from incidents where server = '{name}'") == ([(cause,)] if cause else [])


def test_an_unknown_error_gives_its_phase_and_line_and_asks_for_no_scrapes(sql):
    ((id_, step),) = sql("select incident_id, next_step from incidents where server = 'strange-start'")
    assert "while the server was loading the model" in step
    assert sql(f"select role, statement from evidence where incident_id = '{id_}'") == [
        ("for", "The log says: MoonError: no")
    ]


def test_harmless_errors_are_kept_with_their_reason(sql):
    reasons = dict(sql("select server, reason from harmless_errors"))
    assert reasons.keys() == {"harmless", "outlived"}
    assert reasons["outlived"] == "The server came up afterwards."


@pytest.mark.parametrize(("other_function", "groups"), [("schedule", 1), ("free", 2)])
def test_replicas_are_one_group_only_if_they_die_in_the_same_place(tmp_path, other_function, groups):
    for pod, function in (("chat-0", "schedule"), ("chat-1", other_function)):
        dies(trace("AssertionError", STEP, f"vllm/v1/core/sched.py:{function}")).save(tmp_path / f"in/{pod}.log")
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select count(*), count(distinct deployment), count(distinct group_id) from incidents") == [
        (2, 1, groups)
    ]


def test_a_routine_lookup_does_not_decide_a_chain():
    link = "\n\nDuring handling of the above exception, another exception occurred:\n\n"
    text = trace("KeyError: 'x'", "a.py:get") + link + trace("ValueError: no x", "vllm/config/model.py:__post_init__")
    error = parse_error(text + "\nRuntimeError: Engine core initialization failed.")
    assert [raised.type for raised in error.exceptions] == ["KeyError", "ValueError", "RuntimeError"]
    assert (deciding_exception(error).type, phase_shown(error)) == ("ValueError", "parsing_arguments")
    assert stage_shown(parse_error(trace("KeyError: 1", STEP))) == "serving"


@pytest.mark.parametrize(
    ("path", "place"),
    [
        ("/opt/envs/nixl/lib/python3.12/threading.py", "/lib/python3.12/threading.py:run"),
        ("/opt/envs/nixl/lib/python3.12/site-packages/vllm/utils.py", "vllm/utils.py:run"),
    ],
)
def test_an_environment_s_name_is_no_package(path, place):
    (frame,) = parse_error(f'Traceback (most recent call last):\n  File "{path}", line 1, in run\nTypeError: x').frames
    assert frame.place == place


@pytest.mark.parametrize("line", ["ValueError: layer # 3 is not divisible by 8", "Invalid # of heads: 3"])
def test_a_number_sign_in_a_message_is_no_comment(line):
    assert parse_error(line).lines == [line]
