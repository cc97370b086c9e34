-- histograms: one row per server, 10 s, measure and bucket that is not empty, from traces or from the engine's metrics.
-- A traced request counts in the step in which it ended. Its buckets end on two significant digits, so that a
-- round objective such as 2.5 s is the edge of one.
with observed as (
    select
        server,
        deployment,
        floor(end_s / 10)::bigint as step,
        measure,
        case measure
            when 'latency_s' then latency_s
            when 'ttft_s' then ttft_s
            when 'queue_s' then queue_s
            when 'token_time_s' then coalesce(decode_s, latency_s - ttft_s) / (completion_tokens - 1)
            when 'prompt_tokens' then prompt_tokens
            when 'output_tokens' then completion_tokens
        end as value,
        if(measure = 'token_time_s', completion_tokens - 1, 1) as count
    from timed, (select unnest(enum_range(null::histogram_measure))::histogram_measure as measure)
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
        true as is_traced
    from sized
    group by server, deployment, step, measure, lower, upper
),

candidates as (
    select *, step // 30 as five_minutes
    from (
        select * from traced
        union all by name
        select
            engine_histograms.* replace (server::timed_place as server),
            coalesce(deployment, server)::timed_place as deployment,
            false as is_traced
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
        coalesce(sum(count) filter (not is_traced), 0) as scraped,
        coalesce(sum(count) filter (is_traced) >= 0.9 * scraped, false) as takes_traces
    from candidates
    group by server, deployment, five_minutes, measure
    qualify server is not null or sum(scraped) over (partition by deployment, five_minutes, measure) = 0
)

select
    candidates.* replace (round(count, 6) as count),
    if(is_traced, 'traces', 'metrics') as source,
    to_timestamp(step * 10) as started_at
from candidates
semi join chosen
    on candidates.server is not distinct from chosen.server
    and candidates.deployment is not distinct from chosen.deployment
    and candidates.five_minutes = chosen.five_minutes
    and candidates.measure = chosen.measure
    and is_traced = takes_traces
order by deployment, server, measure, step, lower
