"""Advice names only flags that the server has, with their values."""

import json
import re

import pytest

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.engines import load_engine
from llmortem.catalog.model import Sign
from llmortem.catalog.run import PLACEHOLDER

ENGINES = ("vllm", "sglang", "tensorrt-llm")
OTHER_PROGRAMS = {"--shm-size", "--ipc", "--gpus", "--ulimit", "--pids-limit", "--mem", "--format", "--force-download"}
OTHER_PROGRAMS |= {"--previous", "--since", "--at", "--query-gpu", "--torch-backend"}
# These answer an error that is about one of vLLM's own flags.
ABOUT_FLAGS = {"unknown_flag", "model_is_positional"}


def run(version="0.32.0", engine="vllm", **args):
    return Run({"engine": engine, "version": version, "args": json.dumps({"model": "m", **args})})


def texts_for_any_engine(cause):
    advice = [
        *cause.advice,
        *(a for s in cause.signatures if not s.engine and s.id not in ABOUT_FLAGS for a in s.advice),
    ]
    texts = [cause.fix_text, cause.experiment_text, cause.will_not_help_text]
    texts += [entry.text for entry in (*advice, *cause.facts) if not entry.engine]
    return [part for text in texts for part in ([text] if isinstance(text, str) else text)]


@pytest.mark.parametrize("cause", CAUSES.values(), ids=CAUSES)
def test_a_flag_is_written_as_a_placeholder_that_some_engine_can_fill(cause):
    meanings = {meaning for engine in ENGINES for meaning in load_engine(engine).flags}
    for text in texts_for_any_engine(cause):
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]+", text)) <= OTHER_PROGRAMS, text
        assert {name for kind, name in PLACEHOLDER.findall(text) if kind in ("flag", "bare")} <= meanings, text


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("cause", CAUSES.values(), ids=CAUSES)
def test_every_cause_has_advice_on_every_engine(cause, engine):
    step = cause.next_step(Run({"engine": engine}))
    assert step
    assert "None" not in step


@pytest.mark.parametrize(
    ("cause", "server", "says", "never_says"),
    [
        ("host_oom", run("0.17.0"), "--swap-space", "{"),
        ("host_oom", run("0.18.0"), "memory limit", "--swap-space"),
        ("shutdown_interrupted", run("0.18.0"), "--shutdown-timeout (now the default, 0)", "{"),
        ("shutdown_interrupted", run("0.17.0"), "drain", "--shutdown-timeout"),
        ("kv_quantization", run("0.14.0", kv_cache_dtype="fp8"), "--kv-cache-dtype auto", "{"),
        ("kv_quantization", run("0.15.1", kv_cache_dtype="fp8", dtype="bfloat16"), "dtype bfloat16", "dtype auto"),
        ("prefill_interference", run("0.5.5", "sglang"), "--chunked-prefill-size", "--long-prefill"),
        ("grammar_whitespace_runaway", run("0.5.5", "sglang"), "--constrained-json-disable", "disable_any"),
        ("gpu_oom", run(kv_cache_memory_bytes=9), "Lower --kv-cache-memory-bytes (now 9)", "Lower --gpu"),
        ("startup_kv_insufficient", run(kv_cache_memory_bytes=9), "raise --kv-cache-memory-bytes", "--gpu-memory"),
        ("grammar_desync", run("0.14.0"), "--no-async-scheduling", "{"),
        ("grammar_desync", run("0.14.0", async_scheduling=False), "Upgrade", "--no-async-scheduling"),
        ("kernel_fault", run("0.13.0", enforce_eager=True), "prefix caching (on by default", "async scheduling"),
    ],
)
def test_advice_fits_the_engine_its_version_and_its_defaults(cause, server, says, never_says):
    step = CAUSES[cause].next_step(server)
    assert says in step
    assert never_says not in step


def test_a_crash_names_the_features_that_are_on_most_suspect_first():
    step = CAUSES["kernel_fault"].next_step(run(speculative_config={"method": "mtp"}, aiter=True))
    places = [step.index(name) for name in ("speculative decoding", "AITER", "async scheduling", "CUDA graphs")]
    assert places == sorted(places)


def test_a_line_that_only_one_engine_prints_gets_that_engines_flags():
    step = CAUSES["startup_kv_insufficient"].next_step(Run(), [Sign("startup_kv_insufficient.static_fraction", {})])
    assert step == "Lower --context-length, raise --mem-fraction-static, or add GPUs."


def test_a_parameter_is_never_read_as_a_placeholder():
    assert Run().fill("It says {error}.", {"error": "{flag.port}"}) == "It says {flag.port}."
