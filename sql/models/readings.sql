-- readings: each engine's gauges around the day, from stats lines and from metrics.
create table readings as
with wanted as (
    select *
    from samples
    join (
        select series_id, engine_index, meaning::varchar as meaning, labels like '%"awake"%' as is_awake_gauge
        from series
        where meaning::varchar in (
            'num_requests_running', 'num_requests_waiting', 'kv_cache_usage_perc', 'engine_sleep_state',
            'avg_prompt_throughput_toks_per_s', 'avg_generation_throughput_toks_per_s',
            'prompt_tokens_total', 'generation_tokens_total', 'num_preemptions_total', 'corrupted_requests_total'
        )
    ) using (series_id)
    where server is not null and isfinite(value)
),

stepped as (
    select
        *,
        epoch(sampled_at) - epoch(lag(sampled_at) over series_order) as step_s,
        case
            when step_s > 0 and step_s <= margin_s() and meaning like '%_total'
                then counter_delta(value, lag(value) over series_order)
        end as increase
    from wanted
    window series_order as (partition by server, series_id order by sampled_at)
),

-- Two exports of one server hold the same figure under different labels, so series are never added up.
scraped as (
    select
        server,
        engine_index,
        sampled_at,
        bool_and(is_dated) as is_dated,
        'metrics' as source,
        try_cast(max(value) filter (meaning = 'num_requests_running') as bigint) as running,
        try_cast(max(value) filter (meaning = 'num_requests_waiting') as bigint) as waiting,
        max(value) filter (meaning = 'kv_cache_usage_perc') as kv_usage_ratio,
        coalesce(
            max(increase / step_s) filter (meaning = 'prompt_tokens_total'),
            max(value) filter (meaning = 'avg_prompt_throughput_toks_per_s')
        ) as prompt_tokens_per_s,
        coalesce(
            max(increase / step_s) filter (meaning = 'generation_tokens_total'),
            max(value) filter (meaning = 'avg_generation_throughput_toks_per_s')
        ) as generation_tokens_per_s,
        try_cast(max(increase) filter (meaning = 'num_preemptions_total') as bigint) as preemptions,
        try_cast(max(increase) filter (meaning = 'corrupted_requests_total') as bigint) as corrupted_requests,
        bool_and(value = 0) filter (meaning = 'engine_sleep_state' and is_awake_gauge) as is_asleep,
        arg_min(path, (meaning <> 'num_requests_waiting', path, line)) as path,
        arg_min(line, (meaning <> 'num_requests_waiting', path, line)) as line
    from stepped
    group by server, engine_index, sampled_at
)

select
    server, engine_index, logged_at as sampled_at, is_dated, 'log' as source, running, waiting, kv_usage_ratio,
    prompt_tokens_per_s, generation_tokens_per_s, preemptions, corrupted_requests, path, line
from logs
where kind = 'stats'
union all by name
select * from scraped;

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
