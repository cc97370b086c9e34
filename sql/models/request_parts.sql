-- The three views of a request, each with one row per `request_id` and `attempt`.
-- A client may send one id again, so an id's uses are numbered in time. Windows run only on ids that are reused.

-- clients: which staged records count, as narrow rows. The same request in two files is one request.
create table clients as
with narrow as (
    select
        source, path, line, row_in_file, file_row, request_id, started_at, latency_s, is_dated, is_overlapped, server,
        deployment, address, model, records,
        coalesce(recorded_by in ('envoy', 'nginx'), false) as is_id_assumed,
        hash(request_id, case when request_id is null then (server::varchar, started_at, latency_s, prompt_tokens, error) end) as identity
    from placed_records
    where not is_from_log
),

repeated as (select identity from narrow group by identity having count(*) > 1),

-- A server's id is random. One that a harness made up, such as req-7, proves as little as no id at all.
suspects as (
    select
        narrow.*,
        record.caller,
        record.completion_tokens,
        record.content_chars,
        coalesce(regexp_matches(narrow.request_id, '[0-9a-f]{12}|[0-9A-Za-z]{20}'), false) as is_id_random,
        coalesce(narrow.is_dated and lag(narrow.is_dated) over by_time and narrow.started_at - lag(narrow.started_at) over by_time > interval 2 second, false) as is_later
    from narrow
    semi join repeated using (identity)
    join placed_records as record using (source, file_row)
    window by_time as (partition by identity order by narrow.is_dated, narrow.started_at)
),

-- Such records are copies only if they start together and no field tells them apart. An absent field tells nothing.
variants as (
    select
        * exclude (caller, completion_tokens, content_chars, is_id_random, is_later),
        case when not is_id_random then hash(
            sum(is_later::int) over (partition by identity order by is_dated, started_at),
            case when min(model) over alike <> max(model) over alike then model end,
            case when min(address) over alike <> max(address) over alike then address end,
            case when min(caller) over alike <> max(caller) over alike then caller end,
            case when min(completion_tokens) over alike <> max(completion_tokens) over alike then completion_tokens end,
            case when min(content_chars) over alike <> max(content_chars) over alike then content_chars end,
            case when request_id is null and not is_dated then path::varchar end
        ) end as variant
    from suspects
    window alike as (partition by identity)
),

numbered as (
    select *, row_number() over (partition by source, identity, variant order by started_at, line, row_in_file) as occurrence
    from variants
),

kept as (
    select * exclude (variant, occurrence) replace ((sum(records) over copies)::bigint as records)
    from numbered
    window copies as (partition by identity, variant, occurrence, case when not is_overlapped then source end)
    qualify row_number() over (copies order by latency_s is null, not is_dated, path, line) = 1
)

select *, 1::bigint as attempt from narrow anti join repeated using (identity)
union all by name
select *, row_number() over (partition by identity order by started_at, path, line, row_in_file) as attempt
from kept;

-- spans: a request with several prompts or samples has a span for each.
create table spans as
with placed_spans as (
    select
        staged.* exclude (segment, written_at),
        on_utc(staged.written_at, placed.shift_us) as started_at,
        placed.server, placed.deployment, placed.path
    from staged_spans as staged
    join placed using (segment)
),

reused as (
    select request_id from placed_spans
    group by request_id
    having count(*) > 1 and epoch(max(started_at)) - epoch(min(started_at)) > 1
),

numbered as (
    select *, 1::bigint as attempt from placed_spans anti join reused using (request_id)
    union all
    select * exclude (is_new), sum(is_new::int) over (partition by request_id order by started_at)::bigint
    from (
        select
            *,
            coalesce(started_at - lag(started_at) over (partition by request_id order by started_at) > interval 1 second, true) as is_new
        from placed_spans
        semi join reused using (request_id)
    )
)

select
    request_id,
    attempt,
    min(columns(['started_at', 'server', 'deployment', 'model', 'ttft_s', 'path', 'line'])),
    max(columns([
        'latency_s', 'queue_s', 'prefill_s', 'decode_s', 'prompt_tokens', 'completion_tokens', 'max_tokens',
        'temperature', 'top_p'
    ]))
from numbered
group by request_id, attempt, case when request_id is null then started_at end;

-- logged: what the server's log says of each request. Two servers may each have had a request with one id.
create table logged as
with lines as (
    select * exclude (message), case when kind = 'request_failed' then message end as error
    from logs
    where request_id is not null and kind not in ('preemption', 'warning', 'request_details')
),

arrivals as (select request_id, server, logged_at from lines where kind = 'request_received'),

reused as (
    select request_id, server from arrivals group by all having epoch(max(logged_at)) - epoch(min(logged_at)) > 1
),

uses as (
    select request_id, server, logged_at as since, lead(logged_at, 1, 'infinity') over by_time as until
    from (
        select * from arrivals
        semi join reused using (request_id, server)
        qualify coalesce(logged_at - lag(logged_at) over (partition by request_id, server order by logged_at) > interval 1 second, true)
    )
    window by_time as (partition by request_id, server order by logged_at)
)

select
    lines.request_id,
    1::bigint as attempt,
    lines.server,
    min(columns(['deployment', 'path'])),
    min(line) as line,
    min(logged_at) as started_at,
    max(logged_at) filter (finish_reason is not null or kind in ('request_finished', 'response')) as ended_at,
    bool_or(kind in ('request_received', 'request_added')) as has_arrival,
    bool_and(is_dated) as is_dated,
    max(columns(['max_tokens', 'temperature', 'is_structured', 'ignores_eos', 'error'])),
    -- An abort also follows a failure, and a disconnect after the last token.
    coalesce(max(finish_reason) filter (finish_reason <> 'abort'), max(finish_reason)) as finish_reason,
    count(*) filter (kind = 'fsm_failure') as fsm_failures,
    case when bool_or(token_id = 0) then 0 else arg_min(token_id, line) end as fsm_token_id,
    count(*) filter (is_bang_delta) as logged_bang_deltas
from lines
left join uses
    on lines.request_id = uses.request_id and lines.server = uses.server and logged_at >= since and logged_at < until
group by lines.request_id, lines.server, uses.since;

update logged
set attempt = numbered.attempt
from (
    select rowid as log_row, row_number() over (partition by request_id order by started_at, server) as attempt
    from logged
    where request_id in (select request_id from logged group by request_id having count(*) > 1)
) as numbered
where logged.rowid = numbered.log_row;
