-- Is one version or pod template slower than another?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- If empty: No request was served by a known server. It takes the engine's log or its metrics.
-- Metrics do not name the version. There the pod template tells releases apart, or else the time of the start.
with runs as (
    select
        deployment,
        server,
        version,
        nullif(regexp_extract(server, '.-([a-z0-9]{5,10})-[a-z0-9]{5}$', 1), '') as pod_template,
        if(version is null and pod_template is null, started_at, null) as run_started_at,
        started_at,
        lead(started_at) over (partition by server order by started_at) as next_started_at
    from _serving_runs()
    where $server::varchar is null or $server::varchar in (server, deployment)
),

versions as (
    select
        {'deployment': deployment, 'version': version, 'pod_template': pod_template, 'run': run_started_at} as label,
        deployment,
        server,
        greatest(time_bucket(interval 10 seconds, started_at), $since::timestamptz) as since,
        least(time_bucket(interval 10 seconds, next_started_at), $until::timestamptz, 'infinity') as until
    from runs
)

select
    label.deployment,
    label.version,
    label.pod_template,
    first_at,
    requests,
    failed,
    ttft_p95_s,
    latency_p50_s,
    latency_p95_s,
    latency_mean_s,
    time_per_token_s,
    running
from _figures_of('versions')
inner join (select label, min(since) as first_at from versions group by label) using (label)
where requests > 0 or time_per_token_s > 0
order by label.deployment, first_at
