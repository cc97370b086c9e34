-- incidents: one row per incident that touches the time between $since and $until.
-- A request can begin well before its incident's first sign, so the day after is included too.
select
    incident_id,
    coalesce(group_id, incident_id) as group_id,
    server,
    coalesce(deployment, server) as deployment,
    cause,
    diagnosed_cause,
    confidence,
    started_at,
    coalesce(ended_at, started_at) as ended_at,
    coalesce(is_dated, true) as is_dated,
    affected_requests,
    slowed_requests,
    baseline_latency_s,
    added_latency_s,
    occurrences,
    replicas,
    summary,
    next_step,
    coalesce(is_open, false) as is_open
from incidents
left join incident_states using (incident_id)
where started_at < $until::timestamptz + interval 1 day and coalesce(ended_at, started_at) >= $since
order by started_at, incident_id
