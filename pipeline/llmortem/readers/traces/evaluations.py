"""What evaluation harnesses dump: a question and the model's answer, mostly without times or a finish reason."""

import re
from typing import Any

from llmortem.readers.base import Parsed
from llmortem.readers.traces.answers import as_object, decoded, first_of, usage
from llmortem.readers.traces.apis import Json, api_of_body, finish_reason_of
from llmortem.readers.traces.exchanges import Exchange
from llmortem.readers.traces.field_names import is_flat_record
from llmortem.readers.traces.records import add_timings, named_fields

NAME = "evaluation dump"
# In order of preference. `output` and `answer` come last, since beside the others they hold the reference.
_ANSWER_KEYS = (
    "model_output", "model_outputs", "model_response", "model_answer", "raw_response", "raw_output", "llm_response",
    "llm_output", "generated_text", "generated_answer", "generation", "generations", "response", "responses",
    "response_text", "completion", "completions", "prediction", "predictions", "predict", "pred", "output_text",
    "output_list", "output", "outputs", "answer",
)  # fmt: skip
_QUESTION_KEYS = {
    "prompt", "question", "instruction", "input", "query", "problem", "messages", "origin_prompt", "full_prompt",
    "question_id", "task_id", "doc_id", "sample_id", "model", "model_name", "model_id", "generator",
}  # fmt: skip
_FILE_NAME = re.compile(r"(?:[~.]*|[a-z]\w+:?)/[\w./-]*|[\w.-]+\.(?:jsonl?|csv|txt|log|html|parquet)")
_SAMPLE_KEYS = {"uid", "question_id", "task_id", "sample_id", "doc_id", "ans_id", "answer_id", "score", "reward"}


def matches(value: Json) -> bool:
    if "resps" in value and "doc_id" in value:
        return True
    if not _QUESTION_KEYS & value.keys() or value.get("error") or _has_outcome(value):
        return False
    return bool(_turns(value) or _answers(value))


def _has_outcome(value: Json) -> bool:
    """Such a record is a client's trace, which the general reader takes."""
    return is_flat_record(value)


def read(value: Json, line: int, parsed: Parsed) -> list[Exchange]:
    if "resps" in value:
        return _lm_eval(value, line, parsed)
    model = first_of(value, "model", "model_name", "model_id", "generator")
    exchanges = []
    for texts in [[turn] for turn in _turns(value)] or [_answers(value)]:
        fields = named_fields(value, {})
        finish = finish_reason_of(value.get("stop_reason"))
        exchange = _exchange(texts, line, model, finish, usage(fields["prompt_tokens"], fields["completion_tokens"]))
        exchange.record["request"] = {key: fields[key] for key in ("max_tokens", "temperature")}
        add_timings(exchange, fields | {"ended_at": value.get("tstamp") or fields["ended_at"]})
        exchanges.append(exchange)
    return exchanges


def _exchange(texts: list[str], line: int, model: Any = None, finish: Any = None, counts: Any = None) -> Exchange:
    choices = [{"index": n, "message": {"content": text}, "finish_reason": finish} for n, text in enumerate(texts)]
    body = {"model": model if isinstance(model, str) else None, "choices": choices, "usage": counts}
    # Harnesses often call the engine as a library, or its completions route, and so get unparsed text.
    return Exchange(line, record={"response": body, "is_request_partial": True, "is_raw_text": True})


def _answers(value: Json) -> list[str]:
    """The answer, or each sample of it. A whole response kept as text is left to the general reader."""
    if api_of_body(value):
        return []
    given = next((value[key] for key in _ANSWER_KEYS if value.get(key) is not None), None)
    texts: list[Any] = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) for text in texts):
        return []
    # A job's settings have a `model`, an `input` and an `output` too.
    if len(texts) == 1 and _FILE_NAME.fullmatch(texts[0]):
        return []
    is_body = any(text.startswith(("data:", "event:")) or api_of_body(as_object(text)) for text in texts[:1])
    return [] if is_body or any(_holds_body(item) for item in value.values()) else texts


def _holds_body(value: Any) -> bool:
    return isinstance(value, dict) and api_of_body(value) is not None


def _turns(value: Json) -> list[str]:
    """MT-Bench and Arena-Hard keep the answer of each turn. Other dumps keep the whole conversation."""
    choices, messages = value.get("choices"), value.get("messages")
    if not isinstance(choices, list):
        # A request may end in an assistant's turn too, to have it continued. It has no id of a sample.
        last = as_object(messages[-1]) if isinstance(messages, list) and messages else {}
        if last.get("role") != "assistant" or not _SAMPLE_KEYS & value.keys() or _answers(value):
            return []
        text = last["content"].get("answer") if isinstance(last.get("content"), dict) else last.get("content")
        return [text] if isinstance(text, str) and text and not any(map(_holds_body, value.values())) else []
    turns = (turn for choice in choices if isinstance(choice, dict) for turn in choice.get("turns") or [])
    return [str(turn.get("content") or "") if isinstance(turn, dict) else str(turn) for turn in turns]


def _lm_eval(sample: Json, line: int, parsed: Parsed) -> list[Exchange]:
    """lm-evaluation-harness's `--log_samples`. It writes a sample once for each of its task's filters."""
    parsed.format = "lm-evaluation-harness"
    arguments = sample.get("arguments") or []
    calls = list(arguments.values() if isinstance(arguments, dict) else arguments)
    exchanges = []
    for number, texts in enumerate(sample["resps"]):
        texts = [texts] if isinstance(texts, str) else texts
        call = calls[number] if number < len(calls) else {}
        prompt, options, *_ = [*list(call.values() if isinstance(call, dict) else call), None, None]
        options = decoded(options)
        # A scoring call has its continuation where a generating call has its options.
        if not all(isinstance(text, str) for text in texts) or (calls and not isinstance(options, dict)):
            parsed.notes.append("Log-likelihood samples generate no text, and are left out.")
            continue
        options = options or {}
        exchange = _exchange(texts, line)
        limit = first_of(options, "max_gen_toks", "max_new_tokens", "max_tokens")
        exchange.record["request"] = options | {"max_tokens": limit, "prompt": prompt}
        if sample.get("prompt_hash"):
            exchange.record["link_id"] = f"#{sample['doc_id']}/{number}/{sample['prompt_hash'][:16]}"
        exchanges.append(exchange)
    return exchanges
