-- readings: each engine's gauges around the day, from stats lines and from metrics.
-- The number after a label in a log line, or null.
create macro figure_after(message, label) as try_cast(regexp_extract(message, label || '(\d+(?:\.\d+)?)', 1) as double);

create table readings as
with wanted as (
    select *
    from measures
    join measured_series using (series_id)
    where measure in (
        'num_requests_running', 'num_requests_waiting', 'waiting_for_deferred', 'kv_cache_usage_perc', 'sleep_state_awake',
        'avg_prompt_throughput_toks_per_s', 'avg_generation_throughput_toks_per_s', 'prompt_tokens_total',
        'generation_tokens_total', 'realtime_decode_total', 'realtime_prefill_compute_total', 'num_preemptions_total',
        'corrupted_requests_total', 'lora_requests_info'
    )
),

-- SGLang books `prompt_tokens_total` and `generation_tokens_total` when a request ends, so their standing still says
-- nothing. Its throughput gauge keeps its last value when the engine hangs.
scraped as (
    select
        server,
        engine_index,
        sampled_at,
        bool_and(is_dated) as is_dated,
        'metrics' as source,
        try_cast(max(value) filter (measure = 'num_requests_running') as bigint) as running,
        try_cast(max(value) filter (measure = 'num_requests_waiting') as bigint) as waiting,
        try_cast(max(value) filter (measure = 'waiting_for_deferred') as bigint) as deferred,
        max(value) filter (measure = 'kv_cache_usage_perc') as kv_usage_ratio,
        coalesce(
            max(increase / step_s) filter (measure = 'realtime_prefill_compute_total'),
            sum(increase / step_s) filter (measure = 'prompt_tokens_total'),
            max(value) filter (measure = 'avg_prompt_throughput_toks_per_s')
        ) as prompt_tokens_per_s,
        coalesce(
            max(increase / step_s) filter (measure = 'realtime_decode_total'),
            max(value) filter (measure = 'avg_generation_throughput_toks_per_s' and is_sglang and value is distinct from previous),
            sum(increase / step_s) filter (measure = 'generation_tokens_total' and (increase > 0 or not is_sglang)),
            max(if(is_sglang, 0, value)) filter (measure = 'avg_generation_throughput_toks_per_s')
        ) as generation_tokens_per_s,
        try_cast(max(increase) filter (measure = 'num_preemptions_total') as bigint) as preemptions,
        try_cast(max(increase) filter (measure = 'corrupted_requests_total') as bigint) as corrupted_requests,
        bool_and(value = 0) filter (measure = 'sleep_state_awake') as is_asleep,
        -- This gauge's value is the time at which its labels were set, and older series stay behind.
        arg_max(adapters, (value, adapters)) filter (measure = 'lora_requests_info') as adapters,
        max(adapter_slots) as adapter_slots,
        arg_min(path, (measure <> 'num_requests_waiting', path, line)) as path,
        arg_min(line, (measure <> 'num_requests_waiting', path, line)) as line
    from wanted
    group by server, engine_index, sampled_at
),

everything as (
    select
        server, engine_index, logged_at as sampled_at, is_dated, 'log' as source, running, waiting, kv_usage_ratio,
        try_cast(figure_after(message, 'Deferred: ') as bigint) as deferred,
        prompt_tokens_per_s, generation_tokens_per_s, preemptions, corrupted_requests, path, line
    from logs
    where kind = 'stats'
    union all by name
    select * from scraped
)

select * replace (case when kv_usage_ratio between 0 and 1.001 then least(kv_usage_ratio, 1) end as kv_usage_ratio)
from everything;

-- pressure: each server's peak load in each 10 s. A reading holds until the next one, for a minute at most.
create table pressure as
with held as (
    select
        server,
        source,
        engine_index,
        kv_usage_ratio,
        waiting,
        unnest(generate_series(bucket(sampled_at), greatest(bucket(sampled_at), bucket(until) - 1))) as bucket
    from (
        select
            *,
            least(
                coalesce(lead(sampled_at) over (partition by server, source, engine_index order by sampled_at), sampled_at + interval 20 second),
                sampled_at + interval 60 second
            ) as until
        from readings
        where is_dated
    )
),

per_engine as (
    select server, source, bucket, max(kv_usage_ratio) as kv_usage_ratio, max(waiting) as waiting
    from held
    group by server, source, bucket, engine_index
),

per_source as (
    select server, bucket, max(kv_usage_ratio) as kv_usage_ratio, sum(waiting)::bigint as waiting
    from per_engine
    group by server, source, bucket
)

select server, bucket, max(kv_usage_ratio) as kv_usage_ratio, max(waiting) as waiting
from per_source
group by server, bucket;
