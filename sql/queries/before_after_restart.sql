-- Did a restart or a rollout change the failure rate or the latency?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- $minutes = 60: How far to look on each side of the restart.
-- If empty: No server restarted, and no pod was replaced. For another change, use `llmortem compare --at TIME`.
-- These are the figures as they were. `llmortem compare` allows for load and warm-up.
with runs as (
    select
        *,
        lag(coalesce(ended_at, last_seen_at)) over by_server as stopped_at,
        lag(started_at) over by_server as earlier_start,
        lead(started_at) over by_server as later_start
    from server_runs
    window by_server as (partition by server order by started_at)
),

-- Where pods come back under new names, the row is the whole deployment's.
changes as (
    select deployment, server, started_at, stopped_at, ready_at, earlier_start, later_start
    from runs
    where stopped_at is not null and ready_at is not null
    union all
    select
        deployment,
        null,
        started_at,
        started_at,
        ended_at,
        lag(ended_at) over by_deployment,
        lead(started_at) over by_deployment
    from rollouts
    window by_deployment as (partition by deployment order by started_at)
    qualify (deployment, started_at) not in (select (deployment, started_at) from runs where stopped_at is not null)
),

restarts as (
    select *, coalesce(server, deployment) as name, to_minutes($minutes::integer) as reach
    from changes
    where
        ($server::varchar is null or $server::varchar in (server, deployment))
        and ($since::timestamptz is null or started_at >= $since::timestamptz)
        and ($until::timestamptz is null or started_at < $until::timestamptz)
),

periods as (
    select *, 'before' as side, greatest(stopped_at - reach, earlier_start) as since, stopped_at as until from restarts
    union all
    select *, 'after', ready_at, least(ready_at + reach, later_start) from restarts
),

sides as (
    select {'server': name, 'restarted_at': started_at, 'side': side} as label, members.*, since, until
    from periods
    inner join _members() as members
        on periods.deployment = members.deployment and (periods.server is null or periods.server = members.server)
)

select
    label.server,
    label.restarted_at,
    label.side,
    coalesce(requests, 0) as requests,
    if(requests is null, 0, failed) as failed,
    failed / nullif(requests, 0) as failure_rate,
    latency_with_failures_p95_s as latency_p95_s,
    latency_mean_s,
    time_per_token_s
from _figures_of('sides')
order by label.server, label.restarted_at, label.side desc
