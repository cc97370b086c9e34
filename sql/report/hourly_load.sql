-- hourly_load: one row per deployment and hour from $since to the period's end that the data nearly covers.
-- A calm ten minutes have no standing queue and no incident that slowed requests.
with windows as (
    select
        deployment,
        time_bucket(interval 10 minutes, started_at) as window_at,
        10 * count(distinct started_at) as covered_s,
        sum(output_tokens) / covered_s as tokens_per_s,
        sum(requests) / covered_s as requests_per_s,
        greatest(10 * count(server) / covered_s, 1) as replicas,
        coalesce(avg(waiting) >= 1, false) as has_queue
    from signals
    where
        started_at >= $since and started_at < getvariable('until') and output_tokens is not null
        and exclusion(started_at, server, deployment, null::varchar, null::varchar) is null
    group by all
    having covered_s >= 540
),

slow as (
    select deployment, started_at, ended_at from incidents where list_contains($slow_causes, cause)
),

judged as (
    select
        *,
        not has_queue and not exists (
            from slow
            where
                slow.deployment = windows.deployment
                and slow.started_at < window_at + interval 10 minutes and slow.ended_at >= window_at
        ) as is_calm
    from windows
)

select
    deployment,
    time_bucket(interval 1 hour, window_at) as hour_at,
    avg(tokens_per_s) as tokens_per_s,
    avg(requests_per_s) as requests_per_s,
    avg(replicas) as replicas,
    max(tokens_per_s / replicas) filter (is_calm) as calm_tokens_per_replica_s,
    max(tokens_per_s / replicas) filter (not is_calm) as slow_tokens_per_replica_s,
    bool_or(has_queue) as has_queue
from judged
group by all
having count(*) >= 5
order by deployment, hour_at
