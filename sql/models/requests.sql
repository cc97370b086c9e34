-- requests: the client's record, the span and the log lines of each request. The client's view wins where they differ.
-- Its symptom, cause and incident are filled in when findings are resolved.
select
    joined.* exclude (source, file_row, span_row, log_row),
    joined.server as recorded_server,
    peaks.peak_kv_usage_ratio,
    peaks.peak_waiting,
    record.* exclude (
        request_id, server, deployment, started_at, latency_s, is_dated, model, ttft_s, queue_s, prefill_s, decode_s, prompt_tokens,
        completion_tokens, max_tokens, temperature, top_p, is_structured, ignores_eos, finish_reason, error, path, line,
        records
    ),
    coalesce(record.model, spans.model) as model,
    coalesce(record.ttft_s, spans.ttft_s) as ttft_s,
    coalesce(spans.queue_s, record.queue_s) as queue_s,
    coalesce(spans.prefill_s, record.prefill_s) as prefill_s,
    coalesce(spans.decode_s, record.decode_s) as decode_s,
    coalesce(record.prompt_tokens, spans.prompt_tokens) as prompt_tokens,
    coalesce(record.completion_tokens, spans.completion_tokens) as completion_tokens,
    coalesce(record.max_tokens, spans.max_tokens, logged.max_tokens) as max_tokens,
    coalesce(record.temperature, logged.temperature, spans.temperature) as temperature,
    coalesce(record.top_p, spans.top_p) as top_p,
    coalesce(nullif(logged.is_structured, false), record.is_structured, logged.is_structured) as is_structured,
    coalesce(record.ignores_eos, logged.ignores_eos) as ignores_eos,
    coalesce(record.finish_reason, logged.finish_reason) as finish_reason,
    coalesce(record.error, case when record.finish_reason is null then logged.error end) as error,
    logged.fsm_failures,
    logged.fsm_token_id,
    logged.logged_bang_deltas,
    span_row is not null as has_span,
    log_row is not null as has_log_lines,
    coalesce(record.path, logged.path, spans.path) as path,
    coalesce(record.line, logged.line, spans.line) as line,
    spans.path as span_path,
    spans.line as span_line
from joined
left join placed_records as record using (source, file_row)
left join spans on spans.rowid = span_row
left join logged on logged.rowid = log_row
left join peaks using (request_key)
