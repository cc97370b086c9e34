"""A client's or gateway's spans of model calls: OpenTelemetry's GenAI conventions, old and new, and OpenInference.

The spans may be OTLP JSON, the output of an SDK's console exporter, or a download from Jaeger, Tempo or Phoenix.
"""

from typing import Any

from llmortem.readers.base import Parsed
from llmortem.readers.traces.answers import as_object, decoded, first_of, response_of, status_in, usage
from llmortem.readers.traces.apis import LOOK_UP, Json, api_of_body
from llmortem.readers.traces.exchanges import Exchange
from llmortem.readers.traces.otlp import ENGINE_SPAN, engine_span_row, stage_spans
from llmortem.readers.traces.records import add_timings, as_number
from llmortem.readers.traces.span_shapes import TraceSpan, holds_spans, spans_in, under

NAME = "otel spans"
_CALLS = ("chat", "completion", "generate", "call_llm", "response", "messages", "llm", "inference")
_ANSWER_EVENTS = (
    "gen_ai.choice", "gen_ai.content.completion", "gen_ai.client.inference.operation.details",
)  # fmt: skip
_SETTINGS = ("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_FIRST_TOKEN_EVENTS = ("First Token Stream Event", "gen_ai.content.completion.chunk", "llm.content.completion.chunk")


def matches(value: Json) -> bool:
    return holds_spans(value)


def read(value: Json, line: int, parsed: Parsed) -> list[Exchange]:
    spans = list(spans_in(value))
    if engine_rows := [engine_span_row(span, line) for span in spans if span.name == ENGINE_SPAN]:
        parsed.format = None
        parsed.absorb(stage_spans(engine_rows))
    return [_exchange(span, line) for span in spans if span.name != ENGINE_SPAN and _is_model_call(span)]


def _is_model_call(span: TraceSpan) -> bool:
    """Agents, tools and embeddings have spans too, with many of the same attributes."""
    if span.is_event:
        return span.name in _ANSWER_EVENTS
    values = span.attributes
    if kind := first_of(values, "openinference.span.kind", "langfuse.observation.type", "gen_ai.span.kind"):
        return str(kind).upper() in ("LLM", "GENERATION")
    if operation := first_of(values, "gen_ai.operation.name", "llm.request.type"):
        name = str(operation).lower()
        return any(word in name for word in _CALLS) and "image" not in name and not LOOK_UP.search(name)
    has_model = first_of(values, "gen_ai.request.model", "gen_ai.response.model") is not None
    return has_model and "embed" not in span.name.lower() and "gen_ai.agent.name" not in values


def _exchange(span: TraceSpan, line: int) -> Exchange:
    values = dict(span.attributes)
    for event in span.events:
        if event.name in _ANSWER_EVENTS:
            values = event.attributes | values
    error = _error(span)
    status = as_number(first_of(values, "http.response.status_code", "http.status_code", "error.code"))
    response = answer_in(values, _choice_events(span))
    record = {
        "request": settings_in(values),
        "is_request_partial": True,
        "response": response,
        "status": status or status_in(error) or status_in(str(values.get("error.type"))),
        "error": error,
        "caller": _caller(values, span.resource),
        "url": _url(values),
        "recorded_by": "otel",
        "link_id": span.id,
        "parent_link_id": span.parent_id,
    }
    is_completion = str(first_of(values, "gen_ai.operation.name", "llm.request.type")) in (
        "text_completion", "completion",
    )  # fmt: skip
    exchange = Exchange(line, api="completions" if is_completion and "chat" not in span.name else None, record=record)
    timings = {
        "started_at": span.start,
        "ended_at": span.end,
        "first_chunk_at": next((event.start for event in span.events if event.name in _FIRST_TOKEN_EVENTS), None),
        "ttft_s": first_of(values, "gen_ai.response.time_to_first_chunk", "gen_ai.server.time_to_first_token"),
        "ttft_ms": values.get("ai.response.msToFirstChunk"),
    }
    add_timings(exchange, timings)
    return exchange


def _choice_events(span: TraceSpan) -> list[Json]:
    """Up to version 1.36 of the conventions, each choice is an event: on the span, or in the log."""
    events = [event.attributes for event in (span, *span.events) if event.name == "gen_ai.choice"]
    listed = decoded(span.attributes.get("events"))
    if isinstance(listed, list):
        events += [event for event in listed if as_object(event).get("event.name") == "gen_ai.choice"]
    choices = (as_object(event.get("gen_ai.event.content")) or event for event in events)
    return [
        {"finish_reason": choice.get("finish_reason"), "message": as_object(choice.get("message"))}
        for choice in choices
    ]


def answer_in(values: Json, choice_events: list[Json] | None = None) -> Json:
    """The chat response that a span's attributes describe."""
    reasons = decoded(first_of(values, "gen_ai.response.finish_reasons", "gen_ai.response.finish_reason"))
    finish = reasons[0] if isinstance(reasons, list) and reasons else reasons
    finish = finish or first_of(values, "llm.finish_reason", "llm.response.finish_reason", "ai.response.finishReason")
    counts = usage(
        first_of(values, "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
        first_of(values, "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
        first_of(
            values, "gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens",
            "llm.token_count.prompt_details.cache_read",
        ),
        first_of(
            values, "gen_ai.usage.reasoning.output_tokens", "gen_ai.usage.reasoning_tokens",
            "llm.token_count.completion_details.reasoning",
        ),
    )  # fmt: skip
    response_id = first_of(values, "gen_ai.response.id", "ai.response.id")
    body = response_of(_output(values, choice_events), finish=finish, counts=counts, id=response_id)
    # A failed call has only the model that was asked for, so that name comes first.
    model = values.get("gen_ai.request.model") or _parameters(values).get("model")
    model = model or first_of(values, "llm.model_name", "gen_ai.response.model", "langfuse.observation.model.name")
    return body | {"model": model or body.get("model")}


def _output(values: Json, choice_events: list[Json] | None) -> Any:
    whole = decoded(values.get("output.value"))
    if isinstance(whole, dict) and api_of_body(whole):
        return whole
    messages = under(values, "llm.output_messages")
    if isinstance(messages, list) and len(messages) > 1:
        # These are the items of one answer (reasoning, text, calls), or the deltas of a stream, and no choices.
        return values.get("output.value") if isinstance(whole, dict) else None
    completions = under(values, "gen_ai.completion")
    if isinstance(completions, list):
        completions = [{"role": "assistant"} | as_object(completion) for completion in completions]
    if calls := decoded(values.get("ai.response.toolCalls")):
        return {"role": "assistant", "content": values.get("ai.response.text"), "tool_calls": calls}
    others = ("gen_ai.output", "ai.response.text", "ai.response.object", "langfuse.observation.output", "output.value")
    return values.get("gen_ai.output.messages") or choice_events or messages or completions or first_of(values, *others)


def _parameters(values: Json) -> Json:
    return as_object(first_of(values, "llm.invocation_parameters", "langfuse.observation.model.parameters"))


def settings_in(values: Json) -> Json:
    """The request's settings, as far as the span has them."""
    request = as_object(values.get("input.value")) if "llm.invocation_parameters" in values else {}
    request = request | _parameters(values)
    request |= as_object(request.get("extra_body"))
    request |= {name: values[key] for name in _SETTINGS if (key := f"gen_ai.request.{name}") in values}
    stream = first_of(values, "gen_ai.request.stream", "gen_ai.is_streaming", "llm.is_streaming")
    if stream is not None:
        request["stream"] = str(stream).lower() == "true"
    if any(key.startswith(("llm.tools", "llm.request.functions", "gen_ai.tool.definitions")) for key in values):
        request["tools"] = [{}]
    if first_of(values, "gen_ai.openai.request.response_format", "gen_ai.output.type") in (
        "json_object", "json_schema", "json",
    ) and "gen_ai.output" not in values:  # fmt: skip
        request["response_format"] = {"type": "json_object"}
    return {"messages": first_of(values, "gen_ai.input.messages", "gen_ai.prompt")} | request


def _error(span: TraceSpan) -> str | None:
    exception = next((event.attributes for event in span.events if event.name == "exception"), {})
    kind = first_of(span.attributes, "error.type") or (exception.get("exception.type") if span.has_failed else None)
    if not span.has_failed and not kind:
        return None
    message = str(
        span.status_message or exception.get("exception.message") or span.attributes.get("error.message") or ""
    )
    name = str(kind or "").rpartition(".")[2]
    return (message if name in message else f"{name}: {message}".removesuffix(": ")) or "the span's status is ERROR"


def _caller(values: Json, resource: Json) -> Any:
    named = first_of(values, "metadata.user_api_key_team_alias", "metadata.user_api_key_alias")
    service = str(resource.get("service.name") or "")
    service = "" if service.startswith("unknown_service") else service
    return named or service or first_of(values, "user.id", "enduser.id", "llm.user", "gen_ai.user")


def _url(values: Json) -> Any:
    if host := values.get("server.address"):
        return f"http://{host}:{values['server.port']}" if values.get("server.port") else f"http://{host}"
    return first_of(values, "gen_ai.openai.api_base", "url.full", "http.url")
