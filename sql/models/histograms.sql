-- histograms: one row per server, 10 s, measure and bucket that is not empty, from traces or from the engine's metrics.
-- A traced request counts in the step in which it ended. Its buckets end on two significant digits, so that a
-- round objective such as 2.5 s is the edge of one.
with observed as (
    select server, deployment, floor(end_s / 10)::bigint as step, unnest([
        {measure: 'latency_s', value: latency_s, count: 1},
        {measure: 'ttft_s', value: ttft_s, count: 1},
        {measure: 'queue_s', value: queue_s, count: 1},
        {measure: 'token_time_s', value: coalesce(decode_s, latency_s - ttft_s) / (completion_tokens - 1), count: completion_tokens - 1},
        {measure: 'prompt_tokens', value: prompt_tokens, count: 1},
        {measure: 'output_tokens', value: completion_tokens, count: 1}
    ], recursive := true)
    from timed
),

sized as (
    select
        *,
        pow(10, ceil(log10(greatest(value, 0.001)) - 1e-9) - 2) as width,
        ceil(value / width - 1e-9) as widths
    from observed
    where value between 0 and 1e9 and count > 0
),

traced as (
    select
        server,
        deployment,
        step,
        measure,
        round(greatest(widths - 1, 0) * width, 6) as lower,
        round(greatest(widths, 1) * width, 6) as upper,
        sum(count) as count,
        'traces' as source
    from sized
    group by server, deployment, step, measure, lower, upper
),

candidates as (
    select *, step // 30 as five_minutes
    from (
        select * from traced
        union all by name
        select engine_histograms.*, coalesce(deployment, server) as deployment, 'metrics' as source
        from engine_histograms
        join deployments using (server)
    )
),

-- Traces are finer, but may be a sample, so they are used where they hold nine in ten of what the engine counted.
-- The two sources put one request in different steps, so the choice is made for five minutes at a time.
-- A trace that cannot name the replica would count the replicas' requests again.
chosen as (
    select
        server,
        deployment,
        five_minutes,
        measure,
        coalesce(sum(count) filter (candidates.source = 'metrics'), 0) as scraped,
        if(sum(count) filter (candidates.source = 'traces') >= 0.9 * scraped, 'traces', 'metrics') as source
    from candidates
    group by server, deployment, five_minutes, measure
    qualify server is not null or sum(scraped) over (partition by deployment, five_minutes, measure) = 0
)

select candidates.* replace (round(count, 6) as count), to_timestamp(step * 10) as started_at
from candidates
semi join chosen
    on candidates.server is not distinct from chosen.server
    and candidates.deployment is not distinct from chosen.deployment
    and candidates.five_minutes = chosen.five_minutes
    and candidates.measure = chosen.measure
    and candidates.source = chosen.source
order by deployment, server, measure, step, lower
