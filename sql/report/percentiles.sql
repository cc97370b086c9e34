-- percentiles: one row per measure and period for all servers, for each deployment and for each server, and one per
-- measure and step. Within a histogram's bucket they are interpolated, as Prometheus does; its last has no end.
with bounded as (
    select *, step >= 0 as is_current, if(isfinite(high_s), high_s, low_s) as end_s from timings
),

bins as (
    select
        measure,
        is_current,
        deployment,
        server,
        step,
        if(source = 'requests', max(end_s), min(low_s)) as low_s,
        max(end_s) as end_s,
        sum(requests) as requests,
        source
    from bounded
    group by
        measure, is_current, source, bin_of(end_s), isfinite(high_s),
        grouping sets ((), (deployment), (deployment, server), (step))
),

ranked as (
    select
        *,
        sum(requests) over (whole order by end_s, low_s rows unbounded preceding) as up_to,
        sum(requests) over whole as total
    from bins
    window whole as (partition by measure, is_current, deployment, server, step)
)

select
    measure,
    is_current,
    deployment,
    server,
    step,
    any_value(total) as requests,
    percentile(0.5, low_s, end_s, requests, up_to, total) as p50_s,
    percentile(0.95, low_s, end_s, requests, up_to, total) as p95_s,
    percentile(0.99, low_s, end_s, requests, up_to, total) as p99_s,
    min(source) as source
from ranked
group by measure, is_current, deployment, server, step
order by step
