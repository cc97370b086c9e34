-- steps: one row per 10 s of a deployment, with its servers' signals added up.
with steps as (
    select
        started_at,
        sum(columns([
            'requests', 'prompt_tokens', 'output_tokens', 'decoding_s', 'latency_count', 'latency_sum_s', 'ttft_count',
            'ttft_sum_s', 'phase_count', 'queue_sum_s', 'prefill_sum_s', 'size_count', 'prompt_sum_tokens', 'output_sum_tokens',
            'running', 'waiting', 'kv_usage_ratio', 'computed_tokens'
        ])),
        avg(reported_hit_ratio) as reported_hit_ratio,
        max(running) as most_running,
        max(resolution_s) as resolution_s
    from planned('signals')
    group by started_at
),

-- An idle server's log has no lines, so a replica counts for the whole five minutes in which it is heard.
replicas as (
    select start_of(started_at, 300) as window_at, greatest(count(distinct server), 1) as replicas
    from planned('signals')
    where output_tokens is not null
    group by window_at
),

recorded as (
    select start_of(started_at, 10) as started_at, count(*) as recorded
    from planned('requests')
    where is_dated and prompt_tokens > 0 and completion_tokens > 0
    group by all
)

select steps.*, replicas, coalesce(recorded, 0) as recorded
from steps
inner join replicas on window_at = start_of(steps.started_at, 300)
left join recorded using (started_at)
order by started_at
