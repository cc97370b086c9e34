"""What a report's sentences say about the server: its version, hardware, model and features, and what last worked."""

import re
from typing import Any

from packaging.version import Version

from llmortem.catalog.engines import DEFAULT_ENGINE, load_engine, release_of
from llmortem.catalog.hardware import find_gpu
from llmortem.catalog.reading import circumstances_in
from llmortem.catalog.suspects import suspects
from llmortem.readers.logs.commands import Launch, plain_value
from llmortem.readers.pastes.contrasts import (
    CLAUSE_END,
    blamed_flag,
    blamed_package,
    clauses_of,
    contrast_in,
    went_well,
)
from llmortem.readers.pastes.sentences import Sentence, asserted, stage_said

_ENGINE = re.compile(r"(?i)(?<![\w/.])(vllm|sglang)(?![_/.]\w)", re.ASCII)
# Where neither is named, their own words and the titles of their issue templates tell them apart.
_ENGINE_WORDS = {
    "sglang": r"(?i)sglang|\bsgl[_ -]|lmsysorg|hi-?cache|radix[ -]?cache|\bDP[ -]attention|mem.fraction.static"
    r"|--(?:tp|dp|ep)(?:-size)? \d|--model-path|overlap.schedul|\bspec ?v2|\bNEXTN\b|\A\[Bug\] ",
    "vllm": r"(?i)vllm|EngineCore|gpu.memory.utilization|\A\[\w+\]: ",
}
_VERSION = re.compile(
    r"(?a)(?:(?<![\w.])|(?<=LLM|llm))([vV]?)([01]\.\d{1,2})(\.\d{1,2})?((?:[.-]?(?:rc|post|dev)\d+)*(?:\+[\w.]*\w)?)"
    r"(?!\.?\d|%)"
)
_FINGERPRINT = re.compile(r"system_fingerprint\W+vllm-(\d[\w.+]{3,60})")
_OTHER_PACKAGE = (
    r"lmcache|flashinfer|torch\w*|xgrammar|llguidance|outlines|nixl|mooncake|aiter|triton|tokenizers|transformers"
    r"|kernel|ascend|omni|ray|verl|trl|litellm|webui|ollama|dynamo|kserve|llm-d|fastapi|tensors|modelopt|hub|helm|chart"
)
_OWNER = re.compile(rf"(?i)({_OTHER_PACKAGE})\b|vllm|sglang")
_LEFT_BEHIND = re.compile(
    r"(?i)(?:(?<!versions )(?<!versions \()\bfrom|(?:back|downgrad\w+|revert\w*)(?: \w+)? to)"
    r"\W+(?:(?:vllm|sglang|version|docker|image)\W+)*$"
)
_NO_BETTER = re.compile(r"(?i)^\W*(?:but |and )?(?:it |that |this )?(?:did|does)(?: not|n.t) (?:help|fix|solve|work)")
_WORSE_THAN = re.compile(r"(?i)\b(?:slower|worse) than (?:(?:in|on|vllm|sglang|version) )*(?=v?0\.\d)")
_COMPARISON = re.compile(r"(?i)\b(?:vs|versus|than|compared|between)\b")
_REGRESSION = (
    r"(?i)\b(?:since|(?<!even )after|from) (?:\w+ ){0,3}(?:upgrad|updat|bump)"
    r"(?!\w*[ _](?:the )?(?:weights|transformers))"
    r"|used to work|\bregress(?:ion|ed)\b(?=.*(?:\b0\.\d+\.\d|\bv\d|version|commit|nightly|\bPR))"
    r"|(?:previously|formerly) work|worked (?:\w+ ){0,2}(?:before|previously|until)|升级.{0,12}后"
    r"|\b(?:PR|commit)\W+(?:\S+ ){0,2}(?:breaks|broke)|(?:before|since|after) (?:this|that|the) (?:PR|commit)\b"
)
_GUESS = re.compile(
    r"(?i)\b(?:may|might|could|possibl[ey]|perhaps|either|if|whether|is (?:this|it))\b.*regress"
    r"|regression (?:test|risk)"
)
_FAMILY = re.compile(
    r"(?i)(?<![a-z])(?:Qwen|QwQ|Llama(?!\.cpp|[ _-]?index)|Gemma|DeepSeek|GLM|Kimi|MiniMax|Mi[sx]tral|Ministral"
    r"|Devstral|Magistral|gpt-oss|Nemotron|Granite|InternVL|MiMo|ERNIE|Hunyuan|MiniCPM|Olmo|Jamba|Whisper|Voxtral"
    r"|Phi(?=-?\d))(?:[ -]?[VKRM]?\d{1,2}(?:\.\d)?(?![\dx]))?(?:[-.][A-Za-z\d]+)*"
)
_CONNECTORS = ("LMCache", "NIXL", "Mooncake")
# A setting in such a sentence is an experiment or a remedy, and may not be the one that failed.
_EXPERIMENT = re.compile(
    r"(?i)\b(?:tried|try|trying|workaround|disabl\w+|remov\w+|fix\w*|if|should|helps?|off|unset)\b"
)
_FLAG = r"(?<![\w-])--([a-z][a-z-]{3,60})(?:[= ](\d[\d.]*\b|[a-z]+[_\d]\w*|[a-z]\w*(?=`)))?"
_ASSIGNMENT = r"\b([a-z]+(?:_[a-z]+)*|TP)=[\x22']?([\w.-]{0,60}\w)"


def facts_in(sentences: list[Sentence], notes: str) -> Launch:
    """`notes` is the rest of what was typed, such as a listing of the environment or a client's code."""
    said = "\n".join(sentence.text for sentence in sentences)
    gpu, family = find_gpu(said), _FAMILY.search(said) or _FAMILY.search(notes)
    contrast = contrast_in(sentences)
    facts = {
        "engine": _engine(said, notes),
        "gpu": gpu and gpu[0],
        "model_family": family and family[0].replace(" ", "-")[:80],
        "is_regression": _is_regression(sentences),
        **circumstances_in(said),
        "reported_stage": stage_said(sentences),
        "blamed": " ".join(contrast.blamed),
        "blamed_package": blamed_package(sentences),
        "works": contrast.works,
        "blamed_flag": blamed_flag(sentences),
    }
    facts = {name: value for name, value in (facts | _versions(sentences)).items() if value}
    if "worked_on" in facts:
        facts["is_regression"] = True
    if fingerprint := _FINGERPRINT.search(notes):
        return facts | {"engine": "vllm", "version": fingerprint[1]}
    return facts


def _is_regression(sentences: list[Sentence]) -> bool:
    """People also call a feature that costs speed a regression, so there the word alone says nothing."""
    sentences = [sentence for sentence in sentences if not _GUESS.search(sentence.text)]
    is_about_speed = any(asserted(r"(?i)(?:perf\w*|latency|throughput|length|TTFT|TPOT|[%x×])\W+regress", sentences))
    return any(asserted(_REGRESSION if is_about_speed else rf"{_REGRESSION}|\bregress(?:ion|ed)\b", sentences))


def _engine(said: str, notes: str) -> str | None:
    """A report about one engine may name the other, to say that it works there."""
    named = {name.lower(): None for name in _ENGINE.findall(said)}
    signs = {engine: len(re.findall(words, f"{said}\n{notes}")) for engine, words in _ENGINE_WORDS.items()}
    candidates = [*named, *(engine for engine, words in _ENGINE_WORDS.items() if re.search(words, said))]
    return max(candidates, key=signs.__getitem__, default=None)


def _versions(sentences: list[Sentence]) -> Launch:
    """The `version` that fails, and the newest one before it that the report says it `worked_on`."""
    good, bad = list[str](), list[str]()
    for _, text in sentences:
        known, before, worse = len(bad), "", _WORSE_THAN.search(text)
        for found in _VERSION.finditer(text):
            before, after = text[: found.start()], text[found.end() :]
            owners = list(_OWNER.finditer(before[-60:]))
            is_named = re.search(r"(?i)(?:vllm|sglang)(?:[ -](?:version|openai))?\W{1,4}$", before)
            is_bare = found[2].startswith("0") and (found[1] or found[3]) and not (owners and owners[-1][1])
            if not (is_named or is_bare) or (re.search(r"[A-Za-z]-$", before) and not is_named):
                continue
            clause = CLAUSE_END.split(before)[-1] + " " + CLAUSE_END.split(after)[0]
            if _LEFT_BEHIND.search(before) and _NO_BETTER.search(after):
                continue
            is_left = _LEFT_BEHIND.search(before) or re.match(r"\s*(?:-+>|→)", after)
            if worse:
                is_left = worse if worse.end() == found.start() else None
            (good if went_well(clause) or is_left else bad).append(found[0].lstrip("vV"))
        pair = sorted(bad[known:], key=lambda text: release_of(text) or Version("0"))
        if len(pair) == 2 and release_of(pair[0]) != release_of(pair[1]) and _COMPARISON.search(before) and not worse:
            good.append(pair[0])
            bad.remove(pair[0])
    failing = release_of(bad[0]) if bad else None
    older = {release: text for text in good if (release := release_of(text)) and (not failing or release < failing)}
    if (
        not bad
        and len(older) == 1
        and not any(asserted(_REGRESSION + r"|regress|\b(?:back|but|now|latest)\b", sentences))
    ):
        # "It works on 0.20.1 until the first image arrives" names the version in use.
        return {"version": good[0]}
    return {"version": bad[0] if bad else None, "worked_on": older[max(older)] if older else None}


def _is_experiment(text: str) -> bool:
    return bool(_EXPERIMENT.search(text)) or all(map(went_well, clauses_of(text)))


def settings_in(sentences: list[Sentence], engine: str | None) -> dict[str, Any]:
    """The flags and features that sentences say are in use, for a report that has no launch command."""
    sentences = [sentence for sentence in sentences if not _is_experiment(sentence.text)]
    named = (
        suspect for suspect in suspects().values() if suspect.sets and any(asserted(f"(?i){suspect.words}", sentences))
    )
    flags: dict[str, Any] = {name: value for suspect in named for name, value in suspect.sets.items()}
    for _, found in asserted(rf"(?i)\b(?:{'|'.join(_CONNECTORS)})", sentences):
        flags["kv_connector"] = next(name for name in _CONNECTORS if name.lower() == found[0].lower())
    known = load_engine(engine or DEFAULT_ENGINE).flags
    for _, found in asserted(_ASSIGNMENT, sentences):
        if (name := found[1].replace("TP", "tensor_parallel_size")) in known:
            flags[name] = plain_value(found[2])
    for _, found in asserted(_FLAG, sentences):
        name = found[1].replace("-", "_")
        flags[name.removeprefix("no_")] = plain_value(found[2]) if found[2] else not name.startswith("no_")
    return flags
