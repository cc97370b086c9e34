-- incident_signals: the means around an incident. One row per step for the servers that it hit, one per step and
-- server of its deployment, and one each for the times `before` and `during` it.
with around as (
    select
        *,
        time_bucket(to_seconds($step_s), started_at, $since::timestamptz) as step_at,
        case when started_at < $started_at then 'before' when started_at <= $ended_at then 'during' end as side
    from signals
    where deployment = $deployment and started_at >= $since and started_at < $until
),

marked as (
    -- The replicas that the hit ones replaced are their past.
    select
        *,
        coalesce(list_contains($servers, server), false) or list_contains($servers, deployment)
        or not coalesce(bool_or(started_at > $started_at::timestamptz + interval 10 minutes
            or started_at between $ended_at::timestamptz - interval 20 seconds and $ended_at) over (partition by server), false)
            as is_hit
    from around
)

select
    step_at,
    side,
    server,
    mean_latency_s(latency_sum_s, latency_count, running, waiting, requests) as latency_s,
    sum(queue_sum_s) / nullif(sum(phase_count), 0) as queue_s,
    sum(prefill_sum_s) / nullif(sum(phase_count), 0) as prefill_s,
    sum(decode_sum_s) / nullif(sum(phase_count), 0) as decode_s,
    mean_token_s(decoding_s, output_tokens, running) as token_s,
    sum(requests) / nullif(10 * count(distinct started_at) filter (requests is not null), 0) as requests_per_s,
    sum(prompt_sum_tokens) / nullif(sum(size_count) filter (prompt_sum_tokens is not null), 0) as prompt_tokens,
    sum(output_sum_tokens) / nullif(sum(size_count) filter (output_sum_tokens is not null), 0) as answer_tokens,
    coalesce(sum(prefix_hits) / nullif(sum(prefix_queries), 0), avg(reported_hit_ratio)) as prefix_hit_ratio,
    coalesce(sum(accepted_tokens) / nullif(sum(draft_tokens), 0), avg(reported_acceptance_ratio)) as acceptance_ratio,
    avg(gpu_clock_mhz) as gpu_clock_mhz,
    sum(cpu_throttled_periods) / nullif(sum(cpu_periods), 0) as cpu_throttled_ratio,
    avg(adapters) as adapters
from marked
group by grouping sets ((is_hit, step_at), (is_hit, side), (server, step_at))
having coalesce(is_hit, server is not null) and (step_at is not null or side is not null)
order by step_at, server
