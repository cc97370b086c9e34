"""What a server's launch settings alone show to be worth changing."""

import re
from collections.abc import Iterator

from llmortem.catalog import Run
from llmortem.catalog.engines import ENGINE_NAMES
from llmortem.catalog.names import Refusal, refusal
from llmortem.catalog.review import Suggestion, better_parser, family_of, from_settings, review_file, suggest

# These stand among a run's arguments under our own names, whatever the user typed.
_DERIVED = {
    "aiter", "async_scheduling", "attention_backend", "enable_chunked_prefill", "kv_cache_memory_bytes", "kv_connector",
    "max_model_len", "max_num_seqs", "model", "moe_backend", "speculative_config", "model_family", "memory_limit",
    "checkpoint_dtype", "structured_outputs_backend", "platform", "image", "uncommon_flags", "worked_on",
    "is_regression", "reported_stage", "patched_file", "blamed", "blamed_flag", "works", "has_complaint",
    "is_own_checkpoint", "is_api_error", "blamed_package",
}  # fmt: skip
_VARIABLE = re.compile(r"(?:VLLM|SGLANG|SGL)_\w+")
# The engines' images set these, to say how they were built.
_SET_BY_IMAGE = re.compile(r"_(?:BUILD|IMAGE_TAG|COMMIT|VERSION)(?:_|$)")


def launch_suggestions(run: Run) -> Iterator[Suggestion]:
    yield from filter(None, _refused_names(run))
    yield from from_settings(run)
    yield from filter(None, _parsers(run))


def _refused_names(run: Run) -> Iterator[Suggestion | None]:
    # A server that logged its launch, or served, took its flags.
    has_started = run.get("is_launch_logged") or run.get("has_served")
    # A command alone is checked against the newest release. Beside a log or a complaint, it may be for any.
    if run.version is None and (has_started or any(map(run.get, ("end_reason", "version", "has_complaint")))):
        return
    flags = [f"--{name.replace('_', '-')}" for name in run.args if name.islower() and name not in _DERIVED]
    yield _refused("unknown_flag" if run.version else "flag_of_another_release", [] if has_started else flags, run)
    yield refused_variables([name for name in run.args if _VARIABLE.fullmatch(name)], run)


def refused_variables(names: list[str], run: Run) -> Suggestion | None:
    return _refused("unknown_variable", [name for name in names if not _SET_BY_IMAGE.search(name)], run)


def _refused(rule: str, names: list[str], run: Run) -> Suggestion | None:
    told = [_explained(name, why, run) for name in names if (why := refusal(run.engine, run.version, name))]
    problems, remedies = zip(*told, strict=True) if told else ((), ())
    return suggest(rule, run, {"problem": " ".join(problems), "remedy": " ".join(remedies)})


def _explained(name: str, why: Refusal, run: Run) -> tuple[str, str]:
    engine = ENGINE_NAMES[run.engine]
    lacks = f"{engine} {run.version} has no {name}" if run.version else f"The newest {engine} has no {name}"
    if why.meant:
        return f"{lacks}.", f"Write {why.meant}."
    if why.first_in:
        return f"{lacks}; {why.first_in} has.", f"Upgrade, or drop {name}."
    instead = review_file().replaced.get(run.engine, {}).get(name)
    return f"{lacks}; {why.last_in} still had it.", f"Replace {name} with {instead}." if instead else f"Drop {name}."


def _parsers(run: Run) -> Iterator[Suggestion | None]:
    family, model = family_of(run), str(run.get("model") or "")
    if family is None:
        return
    for kind in ("reasoning", "tool_call"):
        if (given := run.value(f"{kind}_parser")) and (parser := better_parser(kind, run)):
            yield suggest(f"wrong_{kind}_parser", run, {"given": given, "family": family.name, "parser": parser})
    is_off = re.search(r"(?i)thinking\W+false", str(run.get("default_chat_template_kwargs")))
    # A start that was logged and never listened is a script's, which has no parsers.
    is_server = run.get("has_served") or not run.get("is_launch_logged")
    thinks = re.search(family.thinks, model, re.IGNORECASE) and not is_off and not run.get("chat_template")
    if thinks and is_server and not run.value("reasoning_parser") and run.engine in family.reasoning:
        yield suggest("no_reasoning_parser", run, {"parser": family.reasoning[run.engine][0]})


def small_cache(run: Run) -> Suggestion | None:
    """Only for a run whose engine logged a ratio below 1: with sliding windows or recurrent layers, tokens mislead."""
    tokens, length = run.get("kv_cache_tokens"), run.get("max_model_len")
    if not (isinstance(tokens, int) and isinstance(length, int) and tokens < length):
        return None
    return suggest("cache_under_one_context", run, {"ratio": f"{tokens / length:.2f}"})
