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
    latency_mean_s(marked) as latency_s,
    queue_mean_s(marked) as queue_s,
    prefill_mean_s(marked) as prefill_s,
    decode_mean_s(marked) as decode_s,
    time_per_token_s(marked) as token_s,
    sum(requests) / nullif(10 * count(distinct started_at) filter (requests is not null), 0) as requests_per_s,
    prompt_tokens(marked) as prompt_tokens,
    answer_tokens(marked) as answer_tokens,
    prefix_hit_ratio(marked) as prefix_hit_ratio,
    draft_acceptance_ratio(marked) as acceptance_ratio,
    avg(gpu_clock_mhz) as gpu_clock_mhz,
    cpu_throttled_ratio(marked) as cpu_throttled_ratio,
    avg(adapters) as adapters
from marked
group by grouping sets ((is_hit, step_at), (is_hit, side), (server, step_at))
having coalesce(is_hit, server is not null) and (step_at is not null or side is not null)
order by step_at, server
