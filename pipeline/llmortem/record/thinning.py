"""`--sample`: a plainly healthy answer is cut down to its two ends and its length.

Every call keeps its line, so every count and rate stays exact. "Plainly healthy" is far stricter than the diagnosis:
an answer is kept whole if its middle holds anything that a rule might look at.
"""

from typing import Any

import regex

from llmortem.record.answer import Choice, Event, Message

_KEPT_CHARS = 120
_MOST_EMPTY_DELTAS = 2
_MOST_SCRIPTS = 2
_SUSPICIOUS = regex.compile(
    r"""!!!|[<◁▁ĠĊ\uFFFD]|\A\s*[{\[]|\[/?[A-Z_]+\]|\)\]|functools\[|"(?:arguments|parameters)":"""
    r"|(?:assistant|user)(?:\n|final)|### (?:Human|Instruction|User)|\s{8}\Z|(?s:(.)\1{7})\s*\Z"
)
_SCRIPTS = [
    regex.compile(letters)
    for letters in (
        r"[\p{Han}\p{Hiragana}\p{Katakana}]",
        *(rf"\p{{{name}}}" for name in ("Latin", "Cyrillic", "Arabic", "Hebrew", "Thai", "Devanagari", "Greek")),
        *(rf"\p{{{name}}}" for name in ("Hangul", "Bengali", "Tamil")),
    )
]
_CONSTRAINTS = ("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_grammar", "echo")
_NEUTRAL_SAMPLING = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def is_plain_request(fields: dict[str, Any]) -> bool:
    """Whether it asks for free text, with sampling that cannot be what garbles an answer."""
    temperature = fields.get("temperature", 1)
    return (
        not any(name in fields for name in _CONSTRAINTS)
        and all(fields.get(name, neutral) == neutral for name, neutral in _NEUTRAL_SAMPLING.items())
        and isinstance(temperature, int | float)
        and temperature <= 1
    )


def thinned(events: list[Event]) -> dict[str, Any] | None:
    """The keys of the trace record that stand for a chat or completions answer, or None if it must be kept whole."""
    choices = [choice for event in events for choice in event.choices or ()]
    messages = [choice.delta or choice.message or Message(choice.text) for choice in choices]
    contents = [message.content or "" for message in messages]
    thoughts = [message.reasoning or message.reasoning_content or "" for message in messages]
    if (
        not choices
        or choices[-1].finish_reason != "stop"
        or any(event.problem for event in events)
        or any(choice.index or choice.token_ids or choice.logprobs for choice in choices)
        or any(message.tool_calls for message in messages)
        or not all(isinstance(text, str) for text in contents + thoughts)
        or not any(contents[-_MOST_EMPTY_DELTAS - 1 :])
    ):
        return None
    content, reasoning = "".join(contents), "".join(thoughts)
    if not content.strip() or not _is_plain_text(content) or not _is_plain_text(reasoning):
        return None
    kept, kept_reasoning, first, last = _ends(content), _ends(reasoning), events[0], choices[-1]
    choice = Choice(finish_reason="stop", stop_reason=last.stop_reason, matched_stop=last.matched_stop)
    if choices[0].text is None:
        choice.message = Message(kept, kept_reasoning or None)
    else:
        choice.text = kept
    usage = next((event.usage for event in reversed(events) if event.usage), None)
    metrics = next((event.metrics for event in reversed(events) if event.metrics), None)
    return {
        "response": Event(
            first.id, created=first.created, model=first.model, choices=[choice], usage=usage, metrics=metrics
        ),
        "omitted_chars": len(content) - len(kept),
        "omitted_reasoning_chars": len(reasoning) - len(kept_reasoning),
    }


def _is_plain_text(text: str) -> bool:
    if _SUSPICIOUS.search(text):
        return False
    return text.isascii() or sum(bool(script.search(text)) for script in _SCRIPTS) <= _MOST_SCRIPTS


def _ends(text: str) -> str:
    shorter = f"{text[:_KEPT_CHARS]} … {text[-_KEPT_CHARS:]}"
    return shorter if len(shorter) < len(text) else text
