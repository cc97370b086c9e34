-- deployments: one row per deployment and period with data: its extent, its own count of requests, and its replicas.
with steps as (
    select
        deployment,
        started_at >= getvariable('since') as is_current,
        started_at,
        sum(requests) as requests,
        count(distinct server) as replicas
    from noted_signals
    group by all
)

select
    deployment,
    is_current,
    round(coalesce(sum(requests), 0))::bigint as requests,
    quantile_disc(replicas, 0.5) as replicas,
    epoch(max(started_at)) - epoch(min(started_at)) + 10 as covered_s
from steps
where deployment is not null
group by deployment, is_current
