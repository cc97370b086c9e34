-- hourly_load: one row per deployment and hour from $since to the period's end that the data nearly covers.
select
    deployment,
    time_bucket(interval 1 hour, started_at) as hour_at,
    10 * count(distinct started_at) as covered_s,
    sum(output_tokens) / covered_s as tokens_per_s,
    sum(requests) / covered_s as requests_per_s,
    greatest(10 * count(server) / covered_s, 1) as replicas
from signals
where
    started_at >= $since and started_at < getvariable('until') and output_tokens is not null
    and _exclusion(started_at, server, deployment, null::varchar, null::varchar) is null
group by all
having covered_s >= 3000
order by deployment, hour_at
