-- Is one replica slower than the others, or busier?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- If empty: No request was served. It takes a trace, the engine's metrics, or a log with stats lines.
with servers as (
    select
        {'deployment': deployment, 'server': server} as label,
        deployment,
        server,
        coalesce($since::timestamptz, to_timestamp(0)) as since,
        coalesce($until::timestamptz, 'infinity') as until
    from _members()
    where $server::varchar is null or $server::varchar in (server, deployment)
)

select
    label.deployment,
    label.server,
    succeeded as requests,
    ttft_p50_s,
    ttft_p95_s,
    latency_p50_s,
    latency_p95_s,
    latency_mean_s,
    time_per_token_s,
    running,
    waiting
from _figures_of('servers')
where succeeded > 0 or time_per_token_s > 0
order by label.deployment, label.server
