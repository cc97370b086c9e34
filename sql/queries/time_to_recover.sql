-- How long did each kind of incident last?
-- $server: Only this server or deployment.
-- $since: Only from this time, in UTC unless it has an offset.
-- $until: Only before this time.
-- If empty: No incident has ended.
-- A crash lasts until its server serves again, and any other incident until its last sign.
with recovered as (
    select
        group_id,
        any_value(incidents.deployment) as deployment,
        any_value(cause) as cause,
        max(coalesce(epoch(back_at) - epoch(stopped_at), epoch(ended_at) - epoch(started_at))) as took_s
    from incidents
    left join incident_states using (incident_id)
    left join _stops() as stops
        on incidents.server = stops.server and end_reason in ('crash', 'startup_failure')
        and stopped_at between started_at - interval 2 minutes and ended_at + interval 2 minutes
    where
        is_open is not true and not is_excluded
        and ($server::varchar is null or $server::varchar in (incidents.server, incidents.deployment))
        and ($since::timestamptz is null or started_at >= $since::timestamptz)
        and ($until::timestamptz is null or started_at < $until::timestamptz)
    group by group_id
)

select deployment, cause, count(*) as incidents, avg(took_s) as mean_s, max(took_s) as longest_s
from recovered
group by deployment, cause
order by longest_s desc, deployment, cause
